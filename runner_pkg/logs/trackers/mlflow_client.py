"""One run on an MLflow server."""

import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from runner_pkg.logs.sinks.base import Media
from runner_pkg.logs.trackers.client import Refused
from runner_pkg.logs.trackers.outbox import Entry, Target, difference

_ID_TAG = 'runner_pkg.run'  # the server chooses a run's id, so ours is a tag
_STATUS = {'running': 'RUNNING', 'finished': 'FINISHED', 'failed': 'FAILED'}
_MOST_CHARACTERS = 5000
_SPELT_OUT = str.maketrans({'@': '_at_', '<': '_lt_', '>': '_gt_', '=': '_eq_', '+': '_plus_'})
_SEED = 'randomness.seed'  # the settings of every start have it


def _key(name: str) -> str:
    """MLflow refuses a name such as `AR@100`."""
    parts = re.sub(r'[^\w.:/ -]', '_', name.translate(_SPELT_OUT))[:250].split('/')
    return '/'.join(part if part.strip('.') else '_' for part in parts)


@contextmanager
def _refusable() -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.error_code == 'INVALID_PARAMETER_VALUE':
            raise Refused(error.message) from None
        raise


class MLflowRun:
    def __init__(self, target: Target, work_dir: Path) -> None:
        os.environ['MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT'] = 'true'  # it would show the login
        self._client = MlflowClient(target.options.get('tracking_uri'))
        run = self._run = self._find_or_start(target)
        self._id, self._has_state = run.info.run_id, 'runner_pkg.state' in run.data.tags
        self._params = dict(run.data.params)
        self._histories: dict[str, dict[int, float]] = {}
        self._owners: dict[str, str] = {}  # for each of MLflow's keys, the first name that took it
        server, page = self._client.tracking_uri.rstrip('/'), run.info.experiment_id
        server = re.sub(r'(?<=://)[^/]*@', '', server)
        has_page = server.startswith('http')
        self.url = f'{server}/#/experiments/{page}/runs/{self._id}' if has_page else ''

    def _find_or_start(self, target: Target) -> Run:
        client, options = self._client, target.options
        tags = {**(options.get('tags') or {}), _ID_TAG: target.run_id}
        if target.run_id == os.environ.get('MLFLOW_RUN_ID'):
            client.set_tag(target.run_id, _ID_TAG, target.run_id)
            return client.get_run(target.run_id)
        place = options.get('experiment_id')
        if place is None or options.get('experiment'):
            name = options.get('experiment') or 'Default'
            experiment = client.get_experiment_by_name(name)
            place = experiment.experiment_id if experiment else client.create_experiment(name)
        found = client.search_runs([place], f"tags.`{_ID_TAG}` = '{target.run_id}'")
        tags = {key: str(value) for key, value in tags.items()}
        return found[0] if found else client.create_run(place, tags=tags, run_name=options['name'])

    def _held(self, name: str) -> dict[int, float]:
        """What the server had of an earlier start, perhaps one on another machine, by step."""
        key = _key(name)
        if key not in self._histories:
            is_known = key in self._run.data.metrics
            history = self._client.get_metric_history(self._id, key) if is_known else []
            self._histories[key] = {each.step: each.value for each in history}
        return self._histories[key]

    def _owner(self, name: str) -> str:
        return self._owners.setdefault(_key(name), name)

    def records(self, entries: Sequence[Entry]) -> None:
        metrics, dropped = [], ''
        for entry in entries:
            values, step = entry.numbers(), entry.step
            for name in [each for each in values if self._owner(each) != each]:
                del values[name]
                dropped = f'would give {name} the same key as {self._owner(name)}. Rename one.'
            held = {name: self._held(name)[step] for name in values if step in self._held(name)}
            dropped = dropped or difference(step, held, values)
            metrics += [
                Metric(_key(name), value, int(entry.time_s * 1000), step)
                for name, value in values.items()
                if name not in held
            ]
        with _refusable():
            self._client.log_batch(self._id, metrics=metrics)
        if dropped:
            raise Refused(f'it {dropped}')

    def settings(self, values: Mapping[str, Any]) -> None:
        """Parameters are those of the first start. What a resume changes or adds is a tag."""
        texts = {_key(name): str(value)[:_MOST_CHARACTERS] for name, value in values.items()}
        if _SEED not in self._params:  # `mlflow run` has set some of its own by now
            new = [Param(key, text) for key, text in texts.items() if key not in self._params]
            with _refusable():
                self._client.log_batch(self._id, params=new)
            self._params = {**texts, **self._params}
        changed = {
            f'changed.{key}': text
            for key, text in texts.items()
            if self._params.get(key) != text or f'changed.{key}' in self._run.data.tags
        }
        self.notes(changed)

    def notes(self, texts: Mapping[str, str]) -> None:
        tags = [RunTag(_key(name), text[:_MOST_CHARACTERS]) for name, text in texts.items()]
        with _refusable():
            self._client.log_batch(self._id, tags=tags)

    def file(self, name: str, path: Path) -> None:
        if path.is_dir():
            self._client.log_artifacts(self._id, str(path), name)
            return
        folder, base = posixpath.split(name)
        with tempfile.TemporaryDirectory() as scratch:  # MLflow keeps a file's own name
            (link := Path(scratch, base)).symlink_to(path)
            self._client.log_artifact(self._id, str(link), folder or None)

    def media(self, media: Media) -> None:
        name = '/'.join(media.path.parts[-3:])
        if media.kind != 'table':
            self.file(name, media.path)
            return
        table = media.table()  # in the layout that its page shows as a table
        self._client.log_dict(self._id, {'columns': table.columns, 'data': table.rows}, name)

    def state(self, state: str) -> None:
        self.notes({'runner_pkg.state': state})
        self._has_state = True
        if state == 'running':
            self._client.update_run(self._id, status=_STATUS[state])
        else:
            self._client.set_terminated(self._id, _STATUS.get(state, 'KILLED'))

    def close(self) -> None:
        if not self._has_state:  # it was started for a lone test
            self._client.set_terminated(self._id)
