"""Models from torchvision, timm and transformers, each with a batch, at sizes that suit a CPU.

Each takes one tensor and gives class scores. The weights are random, so nothing is downloaded.
"""

import timm
import torch
import torchvision
import transformers
from torch import nn

CLASSES = 10


class Scores(nn.Module):
    def __init__(self, net: nn.Module, is_seq2seq: bool = False) -> None:
        super().__init__()
        self.net, self.is_seq2seq = net, is_seq2seq

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        more = {'decoder_input_ids': tokens} if self.is_seq2seq else {}
        logits = self.net(tokens, **more).logits
        return logits if logits.ndim == 2 else logits.mean(1)


def _text(kind: str, head: str, **sizes: int) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, vocab_size=4000, num_labels=CLASSES, **sizes)
    net = getattr(transformers, f'AutoModelFor{head}').from_config(config)
    return Scores(net, is_seq2seq=head == 'Seq2SeqLM')


def _images(size: int, batch: int = 16):
    return lambda: torch.randn(batch, 3, size, size)


def _tokens() -> torch.Tensor:
    return torch.randint(4000, (8, 128))


_SMALL = dict(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
MODELS = {
    'resnet18': (lambda: torchvision.models.resnet18(num_classes=CLASSES), _images(128)),
    'mobilenet_v3': (lambda: torchvision.models.mobilenet_v3_small(), _images(160)),
    'densenet121': (lambda: torchvision.models.densenet121(), _images(96, 8)),
    'efficientnet_b0': (lambda: timm.create_model('efficientnet_b0'), _images(128, 8)),
    'convnext_atto': (lambda: timm.create_model('convnext_atto'), _images(128)),
    'vit_tiny': (lambda: timm.create_model('vit_tiny_patch16_224', img_size=128), _images(128)),
    'bert': (lambda: _text('bert', 'SequenceClassification', **_SMALL), _tokens),
    'gpt2': (
        lambda: _text(
            'gpt2', 'CausalLM', n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
        ),
        _tokens,
    ),
    'llama': (lambda: _text('llama', 'CausalLM', **_SMALL), _tokens),
    't5': (lambda: _text('t5', 'Seq2SeqLM', d_model=256, d_ff=1024, num_layers=2), _tokens),
}


def batches(name: str, count: int) -> torch.utils.data.DataLoader:
    inputs = torch.cat([MODELS[name][1]() for _ in range(count)])
    dataset = torch.utils.data.TensorDataset(inputs, torch.randint(CLASSES, (len(inputs),)))
    return torch.utils.data.DataLoader(dataset, batch_size=len(inputs) // count)
