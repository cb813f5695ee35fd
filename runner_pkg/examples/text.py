"""A small language model over bytes, and text for it or for a model from transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from runner_pkg.errors import InputError
from runner_pkg.registry import DATASETS, MODELS

MAX_TEXT_BYTES = 256 << 20


def read_text(path: str | None) -> str:
    """A text file, or without one the Python manual that comes with the interpreter."""
    if path is None:
        from pydoc_data.topics import topics

        return '\n'.join(topics[name] for name in sorted(topics))
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f'{path} holds more than {MAX_TEXT_BYTES >> 20} MB of text.')
        return file.read_text('utf-8-sig')
    except UnicodeDecodeError as error:
        raise InputError(
            f'{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8, uncompressed.'
        ) from None
    except OSError as error:
        raise InputError(f'{path} cannot be read: {error}') from None


@DATASETS.register_module()
class TextWindows(Dataset[dict[str, torch.Tensor]]):
    """Windows of `length` tokens: bytes, or those of a `tokenizer`. The last twentieth is 'val'."""

    def __init__(
        self,
        path: str | None = None,
        split: str = 'train',
        length: int = 64,
        tokenizer: str | None = None,
    ) -> None:
        text = read_text(path)
        if tokenizer is None:
            tokens = torch.frombuffer(bytearray(text.encode() or b' '), dtype=torch.uint8)
        else:
            from transformers import AutoTokenizer

            encode: Any = AutoTokenizer.from_pretrained(tokenizer)
            tokens = torch.tensor(encode(text, verbose=False)['input_ids'])
        cut = len(tokens) - max(length, len(tokens) // 20)
        if cut < length:
            raise InputError(f'{path} is too short: it needs at least {2 * length} tokens.')
        self.tokens, self.length = tokens[:cut] if split == 'train' else tokens[cut:], length

    def __len__(self) -> int:
        return len(self.tokens) // self.length

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        window = self.tokens[index * self.length : (index + 1) * self.length].long()
        return {'input_ids': window, 'labels': window}


def paragraphs_by_topic(tokenizer: Any, split: str) -> list[dict[str, Any]]:
    """Paragraphs from two chapters of the Python manual, labelled by chapter. A fifth is 'val'."""
    from pydoc_data.topics import topics

    labelled = [
        {**tokenizer(paragraph, truncation=True, max_length=48), 'label': label}
        for label, name in enumerate(('debugger', 'string-methods'))
        for paragraph in topics[name].split('\n\n')
        if len(paragraph.split()) >= 12
    ]
    return [each for index, each in enumerate(labelled) if (index % 5 == 4) == (split == 'val')]


@MODELS.register_module()
class SmallTransformer(nn.Module):
    def __init__(
        self,
        width: int = 96,
        layers: int = 2,
        heads: int = 4,
        length: int = 64,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        length = input_ids.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=input_ids.device)
        hidden = self.tokens(input_ids) + self.places.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, src_mask=mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {'loss': loss, 'logits': logits}
