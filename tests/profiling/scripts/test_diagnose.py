"""Loops that are not ours, watched in this process."""

import itertools
import json
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import runner_pkg
from runner_pkg.errors import InputError
from tests import clock, kit

pytestmark = pytest.mark.usefixtures('costed_operators')


def train(epochs=2, accumulate=1, workers=0, between=None, validate=False, **data):
    torch.manual_seed(0)
    model = kit.net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(kit.Points(40, noisy=False, **data), 4, shuffle=True, num_workers=workers)
    for _ in range(epochs):
        model.train()
        for number, (points, labels) in enumerate(loader, 1):
            nn.functional.cross_entropy(model(points), labels).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            if between:
                between()
        if validate:
            model.eval()
            for points, _ in DataLoader(kit.Points(8, sleep_s=0.005), 4):
                model(points)
    return [each.tolist() for each in model.state_dict().values()], torch.rand(1).item()


def watched(folder, function, *args, **kwargs):
    with runner_pkg.diagnose(folder) as result:
        function(*args, **kwargs)
    assert not result.diagnosis.failed_rules
    return result.diagnosis


def jitter(point):
    clock.sleep(0.015)
    return point + torch.rand(4)


@pytest.mark.parametrize('workers', [0, 2])
def test_it_names_the_line_words_the_fix_for_code_and_changes_no_result(tmp_path, capsys, workers):
    originals = torch.autograd.backward, DataLoader.__iter__, signal.getsignal(signal.SIGURG)
    with clock.batches_from_workers_take(4 * 0.015), runner_pkg.diagnose(tmp_path) as result:
        seen = train(workers=workers, transform=jitter)
    saved = json.loads((tmp_path / 'diagnosis.json').read_text())
    assert (
        torch.autograd.backward,
        DataLoader.__iter__,
        signal.getsignal(signal.SIGURG),
    ) == originals
    assert seen == train(workers=workers, transform=jitter)
    first = next(each for each in saved['findings'] if each['cause'] == 'data_loading')
    assert (saved['steps'], first['file'], first['code']) == (20, __file__, 'clock.sleep(0.015)')
    assert not any(each['cfg_options'] for each in saved['findings'])
    output = capsys.readouterr().out
    assert 'In code: DataLoader(..., num_workers=' in output or workers
    assert '--cfg-options' not in output and 'clock.sleep(0.015)' in result.report.read_text()


def test_validation_and_accumulation_are_told_from_steps(tmp_path):
    found = watched(tmp_path, train, epochs=3, accumulate=2, validate=True)
    assert found.steps == 30 and found.phases['data_wait'] < 0.01
    assert found.phases['validation'] == pytest.approx(3 * 8 * 0.005, rel=0.05)


def test_code_between_steps_is_a_finding_and_what_follows_the_last_is_not(tmp_path):
    finding = watched(tmp_path, train, between=lambda: clock.sleep(0.02)).findings[0]
    assert finding.cause == 'slow_line' and 'clock.sleep(0.02)' in finding.code
    assert watched(tmp_path, lambda: (train(), clock.sleep(0.6))).phases['loop_code'] < 0.01


class Slow(nn.Linear):
    def forward(self, points):
        clock.sleep(0.01)
        return super().forward(points)


def test_an_optimizer_that_runs_the_step_in_a_closure_is_not_billed_for_it(tmp_path):
    def with_closure():
        model = Slow(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for points, _ in DataLoader(kit.Points(80), 4):
            optimizer.step(lambda points=points: model(points).sum().backward())

    found = watched(tmp_path, with_closure)
    assert found.steps == 20 and found.phases['forward'] > 100 * found.phases['optimizer']


@pytest.mark.parametrize('detached', [False, True])
def test_a_gan_with_no_loader_has_its_thrown_away_gradients_found(tmp_path, detached):
    def gan():
        maker, critic = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))), nn.Linear(256, 1)
        first, second = (torch.optim.SGD(each.parameters(), lr=1e-4) for each in (critic, maker))
        for _ in range(25):
            fake = maker(torch.ones(128, 256))
            critic(fake.detach() if detached else fake).mean().backward()
            first.step()
            second.zero_grad()
            critic(maker(torch.ones(16, 256))).mean().backward()
            second.step()

    found = watched(tmp_path, gan)
    wasted = [each.code for each in found.findings if each.cause == 'unused_gradients']
    assert found.steps == 25 and wasted == (
        [] if detached else ['fake = maker(torch.ones(128, 256))']
    )


def test_steps_ends_the_block_early(tmp_path):
    with runner_pkg.diagnose(tmp_path, steps=7) as result:
        train()
        pytest.fail('The block went on.')
    assert (result.diagnosis.steps, result.diagnosis.state) == (7, 'stopped')


def test_an_error_passes_and_leaves_a_diagnosis(tmp_path):
    calls = iter(range(8, -1, -1))
    with pytest.raises(ZeroDivisionError), runner_pkg.diagnose(tmp_path) as result:
        train(between=lambda: 1 / next(calls))
    assert (result.diagnosis.steps, result.diagnosis.state) == (9, 'failed')
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_block_that_does_not_train_says_so(tmp_path, capsys):
    with runner_pkg.diagnose(tmp_path / 'out') as result:
        list(DataLoader(kit.Points(), 4))
    assert result.diagnosis is None and 'No training step was seen' in capsys.readouterr().out


@pytest.mark.parametrize('steps', [0, 2.5, '3', True])
def test_a_bad_count_of_steps_is_refused_before_the_block(tmp_path, steps):
    with (
        pytest.raises(InputError, match='whole number'),
        runner_pkg.diagnose(tmp_path, steps=steps),
    ):
        pytest.fail('The block ran.')


def test_mmengines_runner_is_followed(tmp_path):
    runner = kit.stock_runner(kit.base_model_config(tmp_path / 'run'))
    runner.register_hook(kit.At('after_train_iter', None, lambda _: clock.sleep(0.05)))
    found = watched(tmp_path, runner.train)
    assert found.steps == 15 and 'clock.sleep(0.05)' in found.findings[0].code
    assert found.phases['validation'] > 0


@pytest.mark.parametrize('by_hand', [False, True])
def test_with_no_loader_steps_forward_and_evaluation_are_still_told_apart(tmp_path, by_hand):
    def loop():
        model = Slow(4, 2)
        optimizer = None if by_hand else torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(12):
            for _ in range(1 if by_hand else 3):
                sum(model(torch.ones(4)) for _ in range(3 if by_hand else 1)).sum().backward()
            if optimizer:
                optimizer.step()
            if step % 4 == 2:
                model.eval()
                for _ in range(20):
                    model(torch.ones(4, 4))
                model.train()

    earlier = nn.Linear(99, 99)  # as from another cell of a notebook
    earlier(torch.ones(99)).sum().backward()
    optimizer = torch.optim.SGD(earlier.parameters())
    found = watched(tmp_path, loop)
    assert not optimizer.state and found.steps == 12 and found.phases['forward'] > 0.03
    assert found.phases['validation'] == pytest.approx(3 * 20 * 0.01, rel=0.2)  # from samples


def test_batches_that_are_fetched_ahead_all_count(tmp_path):
    def loop():
        model = nn.Linear(4, 2)
        for _ in range(2):
            batches = iter(DataLoader(kit.Points(48), 4))
            ahead = [next(batches)]
            while ahead:
                ahead += itertools.islice(batches, 4)
                for _ in range(min(4, len(ahead))):
                    model(ahead.pop(0)[0]).sum().backward()

    assert watched(tmp_path, loop).steps == 24


def test_tracing_inside_the_loop_costs_no_diagnosis(tmp_path):
    trace = partial(torch.jit.trace, nn.Linear(4, 2), torch.ones(1, 4), check_trace=False)
    assert 'the calls of a step' in watched(tmp_path, train, between=trace).examined


@pytest.mark.parametrize('held', ['the input', 'copies'])
def test_an_optimizer_that_holds_none_of_the_models_weights(tmp_path, held):
    def loop():
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)))
        picture = torch.ones(256, 256, requires_grad=held == 'the input')
        copies = [each.detach().clone() for each in model.parameters()]
        optimizer = torch.optim.SGD(copies if held == 'copies' else [picture], lr=1e-4)
        for _ in range(30):
            model(picture).sum().backward()
            optimizer.step()

    fixes = [each.fix[:6] for each in watched(tmp_path, loop).findings if 'grad' in each.cause]
    assert fixes == ([] if held == 'copies' else ['Freeze'])


def test_forward_follows_the_last_of_two_updates_in_a_step(tmp_path):
    def two_optimizers():
        model = Slow(4, 2)
        optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]
        for _ in range(20):
            model(torch.ones(4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    found = watched(tmp_path, two_optimizers)
    assert found.phases['forward'] > 10 * found.phases['loop_code']
