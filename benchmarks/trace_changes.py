"""`analyze --vs` on planted changes, and on two traces of the same code.

python benchmarks/trace_changes.py
"""

import tempfile
import time
from pathlib import Path

import torch
from real_models import MODELS, batches
from torch import nn

from runner_pkg import Runner
from runner_pkg.analysis.traces.analyze import changes_between
from runner_pkg.hooks import ProfilerHook

WARM_UP, STEPS = 2, 5


def after(path, work):
    """Have a layer do more work, and hand on what `work` gives."""

    def plant(model):
        layer = model.get_submodule(path)
        forward = layer.forward
        layer.forward = lambda *args, **kwargs: work(forward(*args, **kwargs))

    return plant


def replace(path, make):
    return lambda model: model.set_submodule(path, make(model.get_submodule(path)))


def larger_kernel(conv):
    return nn.Conv2d(conv.in_channels, conv.out_channels, 7, conv.stride, 3, bias=False)


def wider(mlp):
    return type(mlp)(mlp.fc1.in_features, 4 * mlp.fc1.out_features)


def unfused(model):
    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.p = 0.1


def freeze(path):
    return lambda model: model.get_submodule(path).requires_grad_(False)


def row_by_row(x):
    return torch.stack([row * 1.0 for row in x.flatten(0, 1)]).view_as(x)


def pause(x):
    time.sleep(0.03)
    return x


def sort_too(x):
    return x + 0 * x.sort().values


CONVOLUTION = 'aten::convolution_backward', 'aten::mkldnn_convolution'
# The model, the change, and the beginnings of the names that are right.
CASES = [
    ('resnet18', replace('layer2.1.conv1', larger_kernel), ('layer2.1.conv1', *CONVOLUTION)),
    ('resnet18', after('layer3.0.bn1', pause), ('layer3.0.bn1',)),
    ('mobilenet_v3', after('features.2', sort_too), ('features.2', 'aten::sort')),
    ('vit_tiny', replace('blocks.5.mlp', wider), ('blocks.5.mlp', 'aten::mm', 'aten::addmm')),
    ('vit_tiny', unfused, ('aten::_scaled_dot', 'aten::bmm', 'aten::bernoulli_', 'blocks.')),
    ('bert', after('net.bert.embeddings', row_by_row), ('net.bert.embeddings',)),
    ('gpt2', freeze('net.transformer.h'), ('aten::mm',)),
    ('llama', after('net.model.norm', lambda x: x * torch.linalg.svdvals(x).amax().sign()),
     ('net.model.norm', 'aten::_linalg_svd')),
    ('efficientnet_b0', after('conv_stem', lambda x: x.double().sin().asin().float()),
     ('conv_stem',)),
    ('t5', after('net.lm_head', lambda x: x.cumsum(-1).diff(prepend=x[..., :1] * 0)),
     ('net.lm_head', 'aten::cumsum')),
]  # fmt: skip


def trace(name, folder, plant=None) -> Path:
    torch.manual_seed(0)
    model = MODELS[name][0]()
    if plant:
        plant(model)
    hook = ProfilerHook(by_epoch=False, start=WARM_UP, profile_times=STEPS, with_modules=True)
    Runner(
        model=model,
        loss=nn.CrossEntropyLoss(),
        work_dir=tempfile.mkdtemp(dir=folder),
        train_dataloader=batches(name, WARM_UP + STEPS),
        optim_wrapper=dict(optimizer=torch.optim.SGD(model.parameters(), 1e-4)),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        default_hooks=dict(checkpoint=None),
        custom_hooks=[hook],
        log_level='ERROR',
    ).train()
    return hook.saved[0]


def main() -> int:
    right = quiet = 0
    for name, plant, expected in CASES:
        with tempfile.TemporaryDirectory() as folder:
            old, new, again = trace(name, folder), trace(name, folder, plant), trace(name, folder)
            changed, same = changes_between(new, old), changes_between(again, old).changes
        first = changed.changes[0].name if changed.changes else 'nothing'
        right, quiet = right + first.startswith(expected), quiet + (not same)
        pair = changed.compared[0]
        print(
            f'{name:16}{pair.new_step_us / pair.old_step_us:5.2f}x  {first:32}'
            f'{"right" if first.startswith(expected) else "WRONG"}   same code: '
            f'{", ".join(change.name for change in same[:3]) or "no change"}',
            flush=True,
        )
    print(f'The right part comes first in {right} of {len(CASES)}.')
    print(f'The same code shows no change in {quiet} of {len(CASES)}.')
    return int(right < 9 or quiet < len(CASES))


if __name__ == '__main__':
    raise SystemExit(main())
