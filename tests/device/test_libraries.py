"""Other libraries' models on a GPU, against a hand-written loop, and resumed after a crash."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import kit
from tests.device.tools import DEVICE, only_cuda

pytestmark = only_cuda
STEPS = 12


class Images(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images, labels):
        return {'loss': nn.functional.cross_entropy(self.net(images), labels)}


def images():
    return dict(images=torch.randn(8, 3, 64, 64), labels=torch.randint(10, (8,)))


def tokens():
    ids = torch.randint(500, (4, 50))
    return dict(input_ids=ids, labels=ids)


def resnet():
    return Images(pytest.importorskip('torchvision').models.resnet18(num_classes=10)), images


def vit():
    sizes = dict(img_size=64, depth=2, num_classes=10, drop_path_rate=0.2)
    return Images(pytest.importorskip('timm').create_model('vit_tiny_patch16_224', **sizes)), images


def gpt2():
    transformers = pytest.importorskip('transformers')
    sizes = dict(vocab_size=500, n_embd=128, n_layer=2, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), tokens


def lora():
    peft = pytest.importorskip('peft')
    adapters = peft.LoraConfig(task_type='CAUSAL_LM', lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(gpt2()[0], adapters), tokens


class Job:
    def __init__(self, build, dtype=None, window=1, fused=None, **keys):
        self.build, self.dtype, self.window, self.keys = build, dtype, window, keys
        self.optimizer = dict(type='SGD', lr=0.01, momentum=0.9, fused=fused)

    def parts(self):
        torch.manual_seed(0)
        model, draw = self.build()
        return model, DataLoader([draw() for _ in range(STEPS)], None, pin_memory=True)

    def by_hand(self):
        model, loader = self.parts()
        model.to(DEVICE).train()
        if self.keys.get('channels_last'):
            model.to(memory_format=torch.channels_last)
        options = self.keys.get('compile')
        call = torch.compile(model, **options) if options else model
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=self.optimizer['fused'])
        scaler = torch.amp.GradScaler(DEVICE, enabled=self.dtype == 'float16')
        torch.manual_seed(0)
        for step, batch in enumerate(loader, 1):
            with torch.autocast(DEVICE, getattr(torch, self.dtype or 'half'), bool(self.dtype)):
                loss = call(**{name: each.to(DEVICE) for name, each in batch.items()})['loss']
            scaler.scale(loss / self.window).backward()
            if step % self.window == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return model.state_dict()

    def on_the_runner(self, work_dir, *hooks, **keys):
        model, loader = self.parts()
        wrapper = dict(optimizer=self.optimizer, accumulative_counts=self.window)
        wrapper.update(dict(type='AmpOptimWrapper', dtype=self.dtype) if self.dtype else {})
        cfg = dict(
            model=model,
            work_dir=str(work_dir),
            device=DEVICE,
            train_dataloader=loader,
            optim_wrapper=wrapper,
            train_cfg=dict(max_iters=STEPS),
            randomness=dict(seed=0, deterministic=True),
            default_hooks=dict(checkpoint=dict(interval=5, by_epoch=False)),
        )
        runner = kit.train(cfg, *hooks, **self.keys, **keys)
        assert 'WARNING' not in kit.log_of(runner)
        return model.state_dict()


JOBS = {
    'resnet': Job(resnet),
    'resnet_float16': Job(resnet, 'float16', channels_last=True),
    'vit_bfloat16': Job(vit, 'bfloat16', fused=True),
    'vit_float16_fused': Job(vit, 'float16', window=2, fused=True),
    'gpt2_accumulated': Job(gpt2, window=4),
    'gpt2_recomputed': Job(gpt2, 'bfloat16', activation_checkpointing=['transformer.h.1']),
    'lora_bfloat16': Job(lora, 'bfloat16'),
    'vit_compiled': Job(vit, 'bfloat16', compile=dict(mode='default')),
    'vit_graphs': Job(vit, compile=dict(mode='reduce-overhead')),
    'gpt2_graphs': Job(gpt2, 'bfloat16', compile=dict(mode='reduce-overhead')),
}


@pytest.mark.parametrize('name', JOBS)
def test_it_trains_as_by_hand_and_resumes_exactly(tmp_path, name):
    job = JOBS[name]
    whole = job.on_the_runner(tmp_path / 'whole')
    with pytest.raises(kit.Crash):
        job.on_the_runner(tmp_path / 'cut', kit.crash_at(7, 'after_train_iter'))
    torch.compiler.reset()  # as in a new process
    resumed = job.on_the_runner(tmp_path / 'cut', resume=True)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.compiler.reset()
    torch.testing.assert_close(whole, job.by_hand(), rtol=1e-4, atol=1e-5)
