"""What a run has learned from its errors: what to skip, and what does not fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from runner_pkg.data.loader import ResumableLoader
from runner_pkg.data.skips import Skips
from runner_pkg.errors import ResumeWarning
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state.layout import RankState
from runner_pkg.state.parts.base import Part, Saved


@dataclass(frozen=True)
class SkipState(Part):
    """Going back to an earlier state keeps the skips."""

    train_module: TrainModule
    loaders: Callable[[], dict[str, ResumableLoader]]

    def rank_entries(self) -> RankState:
        entries: RankState = {}
        if (loader := self.loaders().get('train')) and loader.found_skips:
            entries['skipped'] = loader.found_skips.state_dict()
        if self.train_module.too_large is not None:
            entries['too_large'] = self.train_module.too_large
        return entries

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        loader = self.loaders().get('train')
        for rank in saved.ranks:
            if loader and (state := rank.get('skipped')):
                # In a dataset of another size, an index is another sample.
                is_alike = rank['streams']['train']['dataset_size'] == loader.dataset_size
                loader.skip(Skips(state['samples'] if is_alike else {}, set(state['steps'])))
        self.train_module.too_large = saved.mine.get('too_large')
        return []
