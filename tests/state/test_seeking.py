from itertools import chain, islice

from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import InfiniteSampler
from torch.utils.data import BatchSampler

from runner_pkg.data.seeking import seek


@given(st.integers(1, 9), st.integers(0, 50), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_seeking_an_endless_sampler_gives_what_skipping_would(size, skipped, world, rank, shuffle):
    rank %= world
    order = list(islice(InfiniteSampler(range(size), shuffle, seed=1), skipped + 12 * world))
    sampler = InfiniteSampler(range(size), shuffle, seed=1)
    sampler.rank, sampler.world_size = rank, world
    batches = seek(BatchSampler(sampler, 3, False), skipped, 3, world)
    assert list(chain(*islice(batches, 4))) == order[skipped + rank :: world]
