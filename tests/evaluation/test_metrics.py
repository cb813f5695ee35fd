import itertools
import json
import uuid

import pytest
import torch
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.logging import MMLogger
from mmengine.structures import BaseDataElement
from sklearn.metrics import f1_score, top_k_accuracy_score
from torch.utils.data import DataLoader

from runner_pkg import Runner
from runner_pkg.errors import ConfigError, InputError
from runner_pkg.evaluation import Accuracy, TopN, TorchMetric

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(300, 5, generator=GENERATOR)
LABELS = torch.randint(5, (300,), generator=GENERATOR)
F1 = dict(type='torchmetrics.classification.MulticlassF1Score', num_classes=5)

LAYOUTS = {
    'pred and target': lambda s, y: (
        None,
        [dict(pred=a, target=b) for a, b in zip(s, y, strict=True)],
    ),
    'mmpretrain': lambda s, y: (
        None,
        [BaseDataElement(pred_score=a, gt_label=b[None]) for a, b in zip(s, y, strict=True)],
    ),
    'rows and a tuple': lambda s, y: ((s, y), s),
    'rows and a dict': lambda s, y: (dict(inputs=s, labels=y.tolist()), list(s.numpy())),
}


@pytest.fixture(autouse=True)
def log_file(tmp_path):
    path = tmp_path / 'run.log'
    MMLogger.get_instance(uuid.uuid4().hex, log_file=str(path))
    return path


def evaluate(metric, layout='pred and target', scores=SCORES, labels=LABELS):
    evaluator = Evaluator(metric)
    for part in zip(scores.split(64), labels.split(64), strict=True):
        batch, samples = LAYOUTS[layout](*part)
        evaluator.process(samples, batch)
    return evaluator.evaluate(len(labels))


@pytest.mark.parametrize('layout', LAYOUTS)
def test_metrics_agree_with_scikit_learn_and_do_not_warn(layout, log_file):
    metrics = [
        dict(type='runner_pkg.Accuracy', topk=(1, 3)),
        dict(type='runner_pkg.TopN', from_scores=True, name='hit'),
        dict(type='runner_pkg.TorchMetric', metric=F1),
    ]
    found = evaluate(metrics, layout)
    for k in (1, 3):
        expected = top_k_accuracy_score(LABELS, SCORES, k=k)
        assert found[f'accuracy/top{k}'] == pytest.approx(100 * expected)
        assert found[f'hit@{k}'] == pytest.approx(expected)
    assert found['MulticlassF1Score'] == pytest.approx(
        f1_score(LABELS, SCORES.argmax(1), average='macro')
    )
    assert 'WARNING' not in log_file.read_text()


def test_accuracy_takes_class_indices_and_one_hot_targets():
    expected = evaluate(Accuracy())
    assert evaluate(Accuracy(), scores=SCORES.argmax(1)) == expected
    assert evaluate(Accuracy(), labels=torch.eye(5)[LABELS]) == expected


def test_a_diverged_model_scores_zero():
    assert evaluate(Accuracy(topk=5), scores=SCORES * torch.nan) == {'accuracy/top5': 0}


@pytest.mark.parametrize(
    ('metric', 'scores', 'message'),
    [
        (dict(topk=6), SCORES, 'Lower topk to 5'),
        ({}, SCORES[:, :1], 'BinaryAccuracy'),
        ({}, torch.zeros(300, 5, 4), r'shape \(5, 4\)'),
    ],
)
def test_accuracy_explains_predictions_that_it_cannot_use(metric, scores, message):
    with pytest.raises(InputError, match=message):
        evaluate(Accuracy(**metric), scores=scores)


@pytest.mark.parametrize(
    ('batch', 'samples', 'message'),
    [
        (SCORES, SCORES, 'found no targets'),
        ((SCORES, LABELS), SCORES[:2], '2 predictions for 300 targets'),
        (None, [dict(guess=1)], 'no prediction among'),
    ],
)
def test_a_missing_part_of_a_sample_is_named(batch, samples, message):
    with pytest.raises(InputError, match=message):
        Accuracy().process(batch, samples)


def test_saved_results_have_a_line_for_each_sample_beside_the_log(tmp_path):
    found = evaluate(Accuracy(topk=2, save_to='out/samples.jsonl'))
    rows = [json.loads(line) for line in (tmp_path / 'out/samples.jsonl').read_text().splitlines()]
    assert [row['target'] for row in rows] == LABELS.tolist()
    assert [row['index'] for row in rows] == list(range(300))
    hits = sum(row['target'] in row['pred'] for row in rows)
    assert found['accuracy/top2'] == pytest.approx(hits / 3)


def test_a_failed_save_warns_and_keeps_the_metric(log_file):
    assert 'accuracy/top1' in evaluate(Accuracy(save_to=f'{log_file}/samples.jsonl'))
    assert 'Could not save' in log_file.read_text()


def test_top_n_takes_the_best_of_the_first_n():
    def distance(candidate, target):
        return abs(len(candidate) - len(target))

    metric = TopN(distance, n=(1, 2), higher_is_better=False, empty_score=9)
    samples = [
        dict(candidates=['a', 'abc', 'abcd'], target='abcd', time_s=1),
        dict(candidates=[], target='ab', time_s=3),
    ]
    metric.process(None, samples)
    assert metric.evaluate(2) == {
        'distance@1': 6,
        'distance@2': 5,
        'distance/generation_rate': 0.5,
        'distance/generation_time_s': 2,
    }


def test_top_n_reads_no_more_of_a_generator_than_it_needs():
    endless = itertools.count()
    metric = TopN('operator.eq')
    metric.process(None, [dict(pred=endless, target=2)])
    found = metric.evaluate(1)
    assert (found['eq@1'], found['eq@3'], next(endless)) == (0, 1, 3)
    assert found['eq/generation_time_s'] > 0


def test_a_collection_keeps_its_keys_and_starts_afresh_each_time():
    matrix = dict(type='torchmetrics.classification.MulticlassConfusionMatrix', num_classes=5)
    collection = dict(type='torchmetrics.MetricCollection', metrics=dict(f1=F1, matrix=matrix))
    metric = TorchMetric(collection, name='cls')
    for _ in range(2):
        found = evaluate(metric)
        assert sorted(found) == ['cls/f1', 'cls/matrix']
        assert found['cls/matrix'].sum() == 300


def test_a_text_metric_object_gets_lists():
    from torchmetrics.text import WordErrorRate

    metric = TorchMetric(WordErrorRate(), name='wer')
    metric.process(None, [dict(pred='a b', target='a c'), dict(pred='d e', target='d e')])
    assert metric.evaluate(2) == {'wer': 0.25}


@pytest.mark.parametrize(
    ('kind', 'arguments', 'message'),
    [
        (Accuracy, dict(topk=0), 'topk must be a whole number'),
        (Accuracy, dict(topk=()), 'topk is empty'),
        (Accuracy, dict(save_to='a.csv'), 'save_to must name a .jsonl'),
        (TopN, dict(score=3), 'score must be a function'),
        (TopN, dict(score='operator.equ'), "Did you mean 'eq'"),
        (TorchMetric, dict(metric='f1'), 'metric must be a torchmetrics'),
        (TorchMetric, dict(metric=dict(type=F1['type'])), 'cannot build.*num_classes'),
    ],
)
def test_bad_arguments_are_named(kind, arguments, message):
    with pytest.raises(ConfigError, match=message):
        kind(**arguments)


class TokenError(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        for sample in data_samples:
            self.results += (sample['pred'] - sample['target']).abs().tolist()

    def compute_metrics(self, results):
        return {'error': sum(results) / len(results), 'tokens': len(results)}


class WholeBatches(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@pytest.mark.parametrize('form', ['samples', 'a list of batches', 'a stream of batches'])
def test_a_metric_gets_every_result_whatever_the_length_of_the_dataset(tmp_path, form):
    inputs, target = torch.arange(40.0).view(8, 5), torch.zeros(8, 5)
    batches = list(zip(inputs.split(4), target.split(4), strict=True))
    loader = {
        'samples': DataLoader(list(zip(inputs, target, strict=True)), 4),
        'a list of batches': DataLoader(batches, None),
        'a stream of batches': DataLoader(WholeBatches(batches), None),
    }[form]
    runner = Runner(
        torch.nn.Identity(),
        tmp_path,
        loss=torch.nn.L1Loss(),
        val_dataloader=loader,
        val_evaluator=TokenError(),
    )
    assert runner.val() == {'error': 19.5, 'tokens': 40, 'loss': 19.5}
