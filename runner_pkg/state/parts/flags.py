"""Which parameters are frozen, and which layers are in eval mode."""

from runner_pkg.errors import ResumeWarning
from runner_pkg.loops.train_module import TrainModule
from runner_pkg.state.layout import RankState
from runner_pkg.state.parts.base import Part, Saved


class GradAndEvalFlags(Part):
    """A hook that has changed them at one step does not do so again after a resume."""

    def __init__(self, train_module: TrainModule) -> None:
        self._train_module = train_module
        self._as_built: dict[str, bool] | None = None
        self._waiting: RankState = {}
        self._late: dict[str, bool] = {}

    def _now(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self._train_module.module.named_parameters()}

    def rank_entries(self) -> RankState:
        if self._waiting:
            return self._waiting
        model, now = self._train_module.module, self._now()
        built = self._as_built or now
        if built.keys() != now.keys():  # a name may then stand for another parameter
            built = {}
        in_eval_mode = [name for name, each in model.named_modules() if not each.training]
        return {
            'needs_gradient': {k: v for k, v in now.items() if built.get(k) != v},
            'in_eval_mode': in_eval_mode if model.training else None,
        }

    def reset(self) -> None:
        self.load({'needs_gradient': self._as_built or {}})

    def restore(self, saved: Saved) -> list[ResumeWarning]:
        mine = saved.mine
        self._waiting = {
            'needs_gradient': mine.get('needs_gradient', {}),
            'in_eval_mode': mine.get('in_eval_mode'),
        }
        return []

    def begin(self) -> list[ResumeWarning]:
        if self._as_built is None:
            self._as_built = self._now()
        waiting, self._waiting = self._waiting, {}
        self.load(waiting)
        self._late = dict(waiting.get('needs_gradient', {}))
        return []

    def load_for(self, names: list[str]) -> None:
        """Of parameters that training added, once they are back."""
        self.load({'needs_gradient': {k: self._late.pop(k) for k in names if k in self._late}})

    def load(self, state: RankState) -> None:
        model = self._train_module.module
        if flags := state.get('needs_gradient'):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(flags.get(name, parameter.requires_grad))
        if (in_eval_mode := state.get('in_eval_mode')) is not None:
            for name, module in model.named_modules():
                module.training = name not in in_eval_mode
