"""Log records as curves on a Visdom server."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner_pkg.logs.names import is_rate
from runner_pkg.logs.sinks.base import Record, Sink, SinkContext
from runner_pkg.logs.sinks.visdom_client import Address, Sender

_MAX_POINTS = 1000


class VisdomSink(Sink):
    """Curves are sent whole, so a server that was down or restarted catches up."""

    def __init__(self, address: Address, env: str | None) -> None:
        self._address, self._env = address, env
        self._curves: dict[str, tuple[list[int], list[float]]] = {}
        self._sender: Sender | None = None
        self._trained = False

    def state_dict(self) -> dict[str, Any]:
        return {name: [list(steps), list(values)] for name, (steps, values) in self._curves.items()}

    def load_state_dict(self, state: Mapping[str, Sequence[Any]]) -> None:
        self._curves = {name: (list(each[0]), list(each[1])) for name, each in state.items()}

    def open(self, context: SinkContext) -> None:
        self._env = self._env or context.work_dir.name
        self._trained |= context.training
        self._sender = Sender(
            self._address,
            lambda reason: context.warn(
                f'VisdomHook cannot post to {self._address.url}: {reason}. Training goes on, '
                'and the curves will be sent if the server comes back.'
            ),
        )

    def rewind(self, step: int) -> None:
        """The restored curves end at `step`, so sending them takes later steps off the server."""
        for name in self._curves:
            self._show(name)

    def write(self, record: Record) -> None:
        # A lone validation must not replace the curve that a training run left on the server.
        prefix = 'val_only' if record.kind == 'val' and not self._trained else record.kind
        for key, value in record.values.items():
            if record.kind != 'train' or _gets_a_window(key):
                self._add(f'{prefix}/{key}', record.iter, value)

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            sender.close()

    def _add(self, name: str, step: int, value: float) -> None:
        steps, values = self._curves.setdefault(name, ([], []))
        while steps and steps[-1] >= step:
            del steps[-1], values[-1]
        steps.append(step)
        values.append(value)
        if len(steps) > _MAX_POINTS:
            steps[:], values[:] = _thinned(steps, values)
        self._show(name)

    def _show(self, name: str) -> None:
        assert self._sender is not None
        steps, values = self._curves[name]
        trace = {'type': 'scatter', 'mode': 'lines+markers', 'marker': {'size': 3}, 'name': name}
        self._sender.show(
            {
                'eid': self._env,
                'win': name,
                'data': [{**trace, 'x': list(steps), 'y': list(values)}],
                'layout': {'title': {'text': name}, 'xaxis': {'title': {'text': 'step'}}},
                'opts': {'title': name},
            }
        )


def _gets_a_window(name: str) -> bool:
    """The model's values and the learning rates do."""
    if is_rate(name):
        return name.rpartition('.')[2] == 'lr'
    return name not in ('time', 'data_time')


def _thinned(steps: list[int], values: list[float]) -> tuple[list[int], list[float]]:
    """About half of the points, evenly spaced, with the first and the last."""
    width = 2 * (steps[-1] - steps[0]) / _MAX_POINTS
    last_in_bin = {(step - steps[0]) // width: index for index, step in enumerate(steps)}
    kept = sorted({0, *last_in_bin.values()})
    return [steps[index] for index in kept], [values[index] for index in kept]
