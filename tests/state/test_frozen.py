import pytest
import torch

from runner_pkg import Runner
from runner_pkg.errors import CheckpointError
from runner_pkg.state.frozen import fingerprint
from tests import kit

EMA = [dict(type='EMAHook', momentum=0.3)]


def lean(work_dir, **keys):
    return kit.config(work_dir, every=2, freeze='0', save_frozen=False, **keys)


def keys_in(path, section='state_dict'):
    return {key.removeprefix('module.') for key in torch.load(path)[section]}


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(99)
    torch.save(kit.net().state_dict(), tmp_path / 'base.pt')
    return str(tmp_path / 'base.pt')


@pytest.mark.parametrize('hooks', [[], EMA], ids=['plain', 'ema'])
@pytest.mark.parametrize('loads', [False, True], ids=['as built', 'load_from'])
def test_a_file_without_frozen_weights_resumes_exactly_and_tests_alike(
    tmp_path, base, hooks, loads
):
    keys = dict(custom_hooks=hooks, load_from=base if loads else None)
    whole = kit.train(lean(tmp_path / 'a', **keys), save_frozen=True)
    cfg = lean(tmp_path / 'b', **keys)
    for step in (5, 9):
        with pytest.raises(kit.Crash):
            kit.train(cfg, kit.crash_at(step), resume=True)
    resumed = kit.train(cfg, resume=True)
    assert kit.weights(resumed) == kit.weights(whole) and 'WARNING' not in kit.log_of(resumed)

    last = {name: tmp_path / name / 'iter_15.pth' for name in 'ab'}
    for section in ('state_dict', 'ema_state_dict')[: 1 + len(hooks)]:
        assert keys_in(last['a'], section) - keys_in(last['b'], section) == {'0.weight', '0.bias'}
    testing = dict(test_dataloader=cfg['val_dataloader'], test_evaluator=cfg['val_evaluator'])
    scores = [
        Runner.from_cfg({**cfg, **testing, 'load_from': path}).test() for path in last.values()
    ]
    assert scores[0] == scores[1]


def test_a_frozen_weight_that_something_changes_is_saved(tmp_path):
    def drift():
        return kit.At('after_train_iter', 2, lambda runner: runner.model[0].bias.data.mul_(0.5))

    whole = kit.train(lean(tmp_path / 'a'), drift())
    with pytest.raises(kit.Crash):
        kit.train(lean(tmp_path / 'b'), drift(), kit.crash_at(5))
    assert kit.weights(kit.train(lean(tmp_path / 'b'), resume=True)) == kit.weights(whole)
    assert {'0.weight', '0.bias'} & keys_in(tmp_path / 'b/iter_15.pth') == {'0.bias'}


def test_other_frozen_weights_are_refused(tmp_path, base):
    cfg = lean(tmp_path / 'run', load_from=base)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(5))
    torch.save(kit.net().state_dict(), base)
    with pytest.raises(CheckpointError, match='without its frozen weights.*0.weight'):
        kit.train(cfg, resume=True)
    assert kit.checkpoints(tmp_path / 'run') == ['iter_2.pth', 'iter_4.pth']


def test_it_says_when_nothing_is_frozen(tmp_path):
    with pytest.raises(ValueError, match='no parameter is frozen'):
        kit.train(kit.config(tmp_path, save_frozen=False))


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_a_fingerprint_sees_values_and_their_order_but_not_the_memory_format(dtype):
    weight = torch.arange(48).reshape(2, 3, 2, 4).to(dtype)
    others = [weight.flip(0), weight.flip(1), weight.reshape(6, 8), weight.clamp(max=46)]
    assert len(set(map(fingerprint, [weight, *others]))) == 5
    assert fingerprint(torch.eye(99).to(dtype)) != fingerprint(torch.eye(99).flip(0).to(dtype))
    assert fingerprint(weight.to(memory_format=torch.channels_last)) == fingerprint(weight)


def test_a_fingerprint_is_what_stored_files_have():
    assert fingerprint(torch.arange(5000.0)) == '93520bacfd4b537a'


def test_a_second_stage_in_the_same_folder_finds_its_base_where_it_was_set_aside(tmp_path):
    kit.train(kit.config(tmp_path, every=2))
    path = str(tmp_path / 'iter_15.pth')
    second = kit.train(lean(tmp_path, load_from=path))
    runner = Runner.from_cfg(lean(tmp_path / 'other'))
    runner.load_checkpoint(path)
    assert kit.weights(runner) == kit.weights(second)


def test_the_best_model_is_loaded_at_the_end_with_no_warning(tmp_path):
    hook = dict(type='TopKCheckpointHook', monitor='loss', load_best=True)
    runs = [
        kit.train(lean(tmp_path / str(keep), custom_hooks=[hook]), save_frozen=keep)
        for keep in (True, False)
    ]
    assert kit.weights(runs[0]) == kit.weights(runs[1]) and 'WARNING' not in kit.log_of(runs[1])
