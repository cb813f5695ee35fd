"""Each set-up of the fault benchmark, stopped twice."""

import pytest

from benchmarks import fault_setups
from runner_pkg.data.batches import digest_of
from tests import kit


def weights(runner):
    return digest_of([*runner.model.parameters(), *runner.model.buffers()])


def crash(runner):
    raise kit.Crash


def halt(runner):
    runner.halt('a test', save=True)


@pytest.mark.slow
@pytest.mark.parametrize('name', fault_setups.SETUPS)
def test_it_ends_bit_equal_or_says_that_it_will_not(tmp_path, name):
    def run(folder, *hooks):
        return kit.train(fault_setups.config(name, tmp_path / folder), *hooks)

    with pytest.raises(kit.Crash):
        run('parts', kit.At('before_train_iter', 11, crash))
    logs = kit.log_of(run('parts', kit.At('before_train_iter', 18, halt)))
    resumed = run('parts')
    logs += kit.log_of(resumed)
    is_exact = name not in fault_setups.INEXACT
    assert (weights(resumed) == weights(run('whole'))) == is_exact
    assert ('not bit-exact' in logs) != is_exact
    assert ('Steps 10 to 11 ran again, and matched' in logs) == is_exact
    assert 'bit-exact' not in logs or not is_exact or name.startswith('pruned')


def test_a_function_that_a_hook_appended_to_the_transforms_is_missed_after_a_clean_stop(tmp_path):
    """No step runs again then, so the journal shows nothing."""

    def run(*hooks):
        return kit.train(fault_setups.config('transform_added_by_a_hook', tmp_path), *hooks)

    run(kit.At('after_train_iter', 10, halt))
    assert 'dataset.transforms' in kit.log_of(run()).partition('bit-exact')[2]
