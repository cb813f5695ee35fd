"""The first steps of each recipe in configs/, against a loop that is written out by hand."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.optim import Adam, AdamW
from torch.utils._python_dispatch import TorchDispatchMode

from runner_pkg import Runner, load_config
from runner_pkg.examples.mnist import SmallCnn
from runner_pkg.hooks import Hook
from tests import kit
from tests.device.nondeterministic import NONDETERMINISTIC

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]
STEPS = 6


def reseed(step):
    torch.manual_seed(step)
    np.random.seed(step)


class FirstSteps(Hook):
    """Keeps the batches, and gives each step random numbers that a hand-written loop can repeat."""

    def __init__(self):
        self.batches = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.batches.append(copy.deepcopy(data_batch))
        reseed(runner.iter)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if len(self.batches) == STEPS:
            runner.halt('enough')


@pytest.fixture
def recipe(tmp_path):
    """Gives the untrained model, the batches and the runner. The model must end as the runner's."""
    pairs = []

    def start(name, *options):
        options = [f'work_dir={tmp_path}/run', 'device=cpu', *options]
        runner = Runner.from_cfg(load_config(kit.ROOT / 'configs' / name, options))
        model, first = copy.deepcopy(runner.model), runner.register_hook(FirstSteps())
        pairs.append((model, runner.train()))
        assert 'WARNING' not in kit.log_of(runner)
        return model, (reseed(step) or each for step, each in enumerate(first.batches)), runner

    def check():
        ((by_hand, ours),) = pairs
        torch.testing.assert_close(ours.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-6)

    start.check = check
    return start


def update(optimizer, loss, schedule=None, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]['params'], clip)
    optimizer.step()
    if schedule:
        schedule.step()


def test_timm_with_mixup(recipe):
    import timm.data

    model, batches, runner = recipe('timm_mixup.py')
    optimizer = AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * 125)
    mix = timm.data.Mixup(mixup_alpha=0.2, num_classes=10)
    for batch in batches:
        images, shares = mix(*batch)
        update(optimizer, functional.cross_entropy(model(images), shares), schedule)
    recipe.check()
    dataset = runner.train_dataloader.dataset
    assert not dataset[0][0].equal(dataset[0][0])


def test_distilbert(recipe):
    import transformers

    model, batches, runner = recipe('distilbert_classify.py')
    optimizer = AdamW(model.train().parameters(), lr=5e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, runner.max_iters)
    for batch in batches:
        update(optimizer, model(**batch).loss, schedule, clip=1.0)
    recipe.check()
    kind = transformers.AutoModelForSequenceClassification
    exported = kind.from_pretrained(f'{runner.work_dir}/pretrained')
    torch.testing.assert_close(exported.state_dict(), runner.model.state_dict())


def test_lora(recipe):
    import transformers

    model, batches, _ = recipe('lora_gpt2.py')
    optimizer = AdamW(model.train().parameters(), lr=2e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 40)
    for step, batch in enumerate(batches, 1):
        (model(**batch).loss / 2).backward()
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    recipe.check()


def test_gan(recipe):
    model, batches, _ = recipe('gan.py')
    judge = model.discriminator
    for_g = Adam(model.generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    for_d = Adam(judge.parameters(), lr=4e-4, betas=(0.5, 0.999))
    for real, _ in batches:
        fake = model.generator(torch.randn(64, 32))
        of_real = functional.softplus(-judge(real)).mean()
        update(for_d, of_real + functional.softplus(judge(fake.detach())).mean())
        update(for_g, functional.softplus(-judge(fake)).mean())
    recipe.check()


def test_distillation(recipe, tmp_path):
    torch.save(SmallCnn(widths=(32, 64)).state_dict(), tmp_path / 'teacher.pt')
    model, batches, _ = recipe('distill.py', f'teacher_weights={tmp_path}/teacher.pt')
    optimizer = AdamW(model.student.parameters(), lr=3e-3)
    model.teacher.eval()
    for batch in batches:
        update(optimizer, model(*batch)['loss'])
    recipe.check()


def test_detector(recipe):
    model, batches, runner = recipe('detector.py')
    optimizer = AdamW(model.parameters(), lr=3e-4)
    for images, targets in batches:
        update(optimizer, sum(model(images, targets).values()))
    recipe.check()
    assert runner.val().keys() == {'boxes/recall'}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    'name', ['timm_mixup', 'distilbert_classify', 'lora_gpt2', 'finetune_gpt2', 'detector']
)
def test_a_step_has_no_operator_that_a_gpu_refuses_when_deterministic(tmp_path, name):
    """tests/device runs the other configs on the simulated device."""
    runner = Runner.from_cfg(load_config(kit.ROOT / f'configs/{name}.py', [f'work_dir={tmp_path}']))
    runner._build_lazy_parts()
    batch = next(iter(runner.train_dataloader))
    runner.model.train()
    with runner.step.training(), Operators() as seen:
        runner.step.train(batch)
    assert any('backward' in each for each in seen.names) and not seen.names & NONDETERMINISTIC
