"""Narrowed configs of each package. Each inherits with `_base_=['package::...']`."""

import json
from pathlib import Path

import pytest

from runner_pkg.analysis.run import Run

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).with_name('configs')


@pytest.mark.parametrize(
    ('name', 'metric', 'least'),
    [('resnet', 'accuracy/top1', 20), ('fcn', 'mIoU', 40), ('detr', 'coco/bbox_mAP', 0)],
)
def test_it_trains_and_evaluates(lab, tmp_path, name, metric, least):
    printed = lab.train(CONFIGS / f'{name}.py', tmp_path)
    records = list(Run.at(tmp_path).records())
    losses = [record['loss'] for record in records if record['kind'] == 'train']
    assert losses[-1] < losses[0]
    assert records[-1]['kind'] == 'val' and records[-1][metric] >= least
    before = printed[: printed.index('loss: ')]
    assert before.count('\n') < 20 and 'WARNING' not in before, before


@pytest.mark.parametrize('workers', [0, 1])
def test_a_slow_transform_is_named_by_its_class(lab, tmp_path, workers):
    option = f'train_dataloader.num_workers={workers}'
    lab.train(CONFIGS / 'dawdling.py', tmp_path, '--cfg-options', option)
    findings = json.loads((tmp_path / 'diagnosis.json').read_text())['findings']
    places = {finding['cause']: finding['where'] for finding in findings}
    assert places['data_loading'].startswith('Dawdle.transform (slow_transform.py:')


@pytest.mark.parametrize('name', ['resnet', 'fcn', 'detr'])
def test_a_smoke_run_warns_only_that_these_validate_on_their_training_images(lab, tmp_path, name):
    no_test = ('test_dataloader=None', 'test_evaluator=None')
    printed = lab.train(CONFIGS / f'{name}.py', tmp_path, '--smoke', '--cfg-options', *no_test)
    warnings = [line for line in printed.splitlines() if 'WARNING' in line]
    assert len(warnings) == 1, printed
    assert '64 of the 64 validation samples are in the training set' in warnings[0]


def test_a_resume_under_another_hash_seed_finds_the_same_data(lab, tmp_path, monkeypatch):
    """A data element keeps its fields in sets."""
    monkeypatch.setenv('PYTHONHASHSEED', '1')
    lab.train(CONFIGS / 'detr.py', tmp_path, '--cfg-options', 'train_cfg.max_epochs=1')
    monkeypatch.setenv('PYTHONHASHSEED', '2')
    printed = lab.train(CONFIGS / 'detr.py', tmp_path, '--resume')
    assert 'Resum' in printed and 'WARNING' not in printed, printed
