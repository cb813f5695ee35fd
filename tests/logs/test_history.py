import pytest
import torch
from mmengine.logging import HistoryBuffer

from runner_pkg.logs.history import History


def test_history_answers_as_mmengines_does_in_bounded_space():
    ours, theirs = History(max_length=50), HistoryBuffer()
    for index in range(1000):
        value, count = (index * 37) % 101 - 20.0, 1 + (index % 97 == 0)
        ours.update(torch.tensor(value) if index % 3 else value, count)
        theirs.update(value, count)
    for method in ('mean', 'min', 'max'):
        for window in (None, 1, 50):
            assert ours.statistics(method, window) == pytest.approx(
                theirs.statistics(method, window)
            )
    assert ours.current() == theirs.current()
    assert len(ours.data[0]) <= 100
