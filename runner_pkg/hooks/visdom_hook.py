"""Shows live curves on a Visdom server."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner_pkg.config.values import whole_number
from runner_pkg.distributed import comm
from runner_pkg.errors import ConfigError
from runner_pkg.hooks.base import Hook, RunnerLike
from runner_pkg.logs.values import scalars_of, train_values
from runner_pkg.logs.visdom_client import Address, Sender
from runner_pkg.loops.triggers import Trigger
from runner_pkg.registry import HOOKS

_MAX_POINTS = 1000


@HOOKS.register_module()
class VisdomHook(Hook):
    """A window for each loss, learning rate and metric, with a point every `interval` steps.

    Curves are sent whole, so a server that was down or restarted catches up. `env` is by
    default the name of the work folder.
    """

    priority = 'BELOW_NORMAL'

    def __init__(
        self,
        server: str = 'http://localhost',
        port: int = 8097,
        *,
        env: str | None = None,
        interval: int = 10,
    ) -> None:
        if whole_number('port', port) > 65535:
            raise ConfigError(f'port must be at most 65535, not {port}.')
        if env is not None and (not isinstance(env, str) or not env):
            raise ConfigError(f"env must be a name such as 'main', not {env!r}.")
        self.address = Address.parse(server, int(port))
        self.env = env
        self._trigger = Trigger(whole_number('interval', interval), at_end=True)
        self._curves: dict[str, tuple[list[int], list[float]]] = {}
        self._sender: Sender | None = None
        self._trains = False

    def state_dict(self) -> dict[str, Any]:
        return {name: [list(steps), list(values)] for name, (steps, values) in self._curves.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._curves = {name: (list(each[0]), list(each[1])) for name, each in state.items()}

    def before_train(self, runner: RunnerLike) -> None:
        self._trains = True
        # This takes the steps that a resume will redo off the server.
        for name in self._curves:
            self._show(runner, name)

    def after_train_iter(
        self, runner: RunnerLike, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._trigger.due(runner.iter + 1, runner.max_iters):
            values = train_values(runner, runner.iter % self._trigger.interval + 1)
            shown = {
                key: value
                for key, value in values.items()
                if not key.endswith(('time', 'base_lr', 'momentum'))
            }
            self._add(runner, 'train', shown, runner.iter + 1)

    def after_val_epoch(self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None) -> None:
        # A lone validation must not replace the curve that a training run left on the server.
        self._add(runner, 'val' if self._trains else 'val_only', scalars_of(metrics), runner.iter)

    def after_test_epoch(
        self, runner: RunnerLike, metrics: Mapping[str, Any] | None = None
    ) -> None:
        self._add(runner, 'test', scalars_of(metrics), runner.iter)

    def after_run(self, runner: RunnerLike) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()

    def on_exception(self, runner: RunnerLike, exception: BaseException) -> None:
        self.after_run(runner)

    def _add(self, runner: RunnerLike, phase: str, found: dict[str, float], step: int) -> None:
        for key, value in found.items():
            steps, values = self._curves.setdefault(f'{phase}/{key}', ([], []))
            while steps and steps[-1] >= step:
                del steps[-1], values[-1]
            steps.append(step)
            values.append(value)
            if len(steps) > _MAX_POINTS:
                steps[:], values[:] = _thinned(steps, values)
            self._show(runner, f'{phase}/{key}')

    def _show(self, runner: RunnerLike, name: str) -> None:
        if comm.rank() != 0:
            return
        if self._sender is None:
            self._sender = Sender(
                self.address,
                lambda reason: runner.logger.warning(
                    f'VisdomHook cannot post to {self.address.url}: {reason}. Training goes on, '
                    'and the curves will be sent if the server comes back.'
                ),
            )
        steps, values = self._curves[name]
        trace = {'type': 'scatter', 'mode': 'lines+markers', 'marker': {'size': 3}, 'name': name}
        self._sender.show(
            {
                'eid': self.env or Path(runner.work_dir).absolute().name,
                'win': name,
                'data': [{**trace, 'x': list(steps), 'y': list(values)}],
                'layout': {'title': {'text': name}, 'xaxis': {'title': {'text': 'step'}}},
                'opts': {'title': name},
            }
        )


def _thinned(steps: list[int], values: list[float]) -> tuple[list[int], list[float]]:
    """About half of the points, evenly spaced, with the first and the last."""
    width = 2 * (steps[-1] - steps[0]) / _MAX_POINTS
    last_in_bin = {(step - steps[0]) // width: index for index, step in enumerate(steps)}
    kept = sorted({0, *last_in_bin.values()})
    return [steps[index] for index in kept], [values[index] for index in kept]
