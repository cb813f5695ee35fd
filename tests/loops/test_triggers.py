from hypothesis import given
from hypothesis import strategies as st

from runner_pkg.loops.triggers import Trigger, ValidationPlan


def test_a_trigger_fires_from_its_beginning_and_at_the_end():
    assert [n for n in range(1, 10) if Trigger(3, 2, True).due(n, 9)] == [2, 5, 8, 9]
    assert [n for n in range(1, 10) if Trigger(-1).due(n, 9)] == []


@given(
    st.integers(0, 30),
    st.integers(1, 9),
    st.dictionaries(st.integers(1, 30), st.integers(1, 9), max_size=3),
    st.integers(0, 30),
    st.integers(1, 30),
)
def test_validations_to_come_are_counted_without_walking_them(
    begin, interval, changes, done, total
):
    plan = ValidationPlan(begin, interval, sorted(changes.items()))
    due = [n for n in range(done + 1, total + 1) if plan.due(n, total)]
    assert plan.remaining(done, total) == len(due)
