"""A resume with other data than the run had."""

import pytest
import torch
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, random_split

from runner_pkg import ConfigError
from runner_pkg.data.fingerprints import fingerprint_of, has_other_labels, row_checksums
from tests import kit

POINTS = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] > 0).long()


class OwnIter(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def train(folder, datasets, kind=DataLoader, epochs=2, hooks=(), **keys):
    loaders = [kind(dataset, 16, shuffle=dataset is datasets[0]) for dataset in datasets]
    cfg = kit.config(folder, train_dataloader=loaders[0], val_dataloader=loaders[1], resume=True)
    return kit.train(cfg, *hooks, train_cfg=dict(max_epochs=epochs), **keys)


def subsets(seed):
    generator = torch.Generator().manual_seed(seed)
    return random_split(TensorDataset(POINTS, LABELS), [90, 30], generator)


def copies(seed, points=POINTS, labels=LABELS):
    """As from scikit-learn's train_test_split."""
    return [TensorDataset(points[part.indices], labels[part.indices]) for part in subsets(seed)]


def stop_inside():
    return [kit.At('after_train_iter', 8, lambda runner: runner.halt('preempted', save=True))]


@pytest.mark.parametrize('kind', [DataLoader, OwnIter])
@pytest.mark.parametrize('split', [subsets, copies])
@pytest.mark.parametrize('inside', [False, True])
def test_another_split_is_refused_before_a_step(tmp_path, kind, split, inside):
    train(tmp_path, split(0), kind, hooks=stop_inside() if inside else ())
    calls = kit.Calls()
    with pytest.raises(ConfigError, match='samples that were held out.*manual_seed'):
        train(tmp_path, split(1), kind, 3, [calls])
    assert not calls.at('before_train_iter') and not calls.at('before_val')
    assert 'WARNING' not in kit.log_of(train(tmp_path, split(0), kind, 3))


@pytest.mark.parametrize('kind', [DataLoader, OwnIter])
def test_other_labels_are_refused_unless_the_change_is_meant(tmp_path, kind):
    train(tmp_path, copies(0), kind)
    with pytest.raises(ConfigError, match="other labels.*resume_data='new_pass'"):
        train(tmp_path, copies(0, labels=1 - LABELS), kind, 3)
    train(tmp_path, copies(0, labels=1 - LABELS), kind, 3, resume_data='new_pass')
    assert train(tmp_path, copies(0, labels=1 - LABELS), kind, 4).epoch == 4


@pytest.mark.parametrize(
    ('classes', 'is_refused'), [(['ant', 'cat', 'dog'], True), (['cat', 'dog', 'elk'], False)]
)
def test_a_new_class_must_not_move_the_others(tmp_path, classes, is_refused):
    before, now = copies(0), copies(0)
    before[0].classes, now[0].classes = ['cat', 'dog'], classes
    train(tmp_path, before)
    if is_refused:
        with pytest.raises(ConfigError, match='other labels'):
            train(tmp_path, now, epochs=3)
    else:
        assert 'WARNING' not in kit.log_of(train(tmp_path, now, epochs=3))


@pytest.mark.parametrize('change', ['order', 'scale'])
def test_data_that_differ_in_a_harmless_way_go_on_and_say_so_once(tmp_path, change):
    train(tmp_path, copies(0))
    now = copies(0, points=2 * POINTS) if change == 'scale' else copies(0)
    now[0].tensors = tuple(field.flip(0) for field in now[0].tensors)
    assert kit.log_of(train(tmp_path, now, epochs=3)).count('gives other data than before') == 1
    assert 'WARNING' not in kit.log_of(train(tmp_path, now, epochs=4))


class Augmented:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        point, label = self.dataset[index]
        return point + torch.rand(4), label


@pytest.mark.parametrize('split', [subsets, copies])
@pytest.mark.parametrize('step', [2, 8])
def test_random_transforms_do_not_hide_another_split(tmp_path, split, step):
    def augmented(seed):
        first, second = split(seed)
        return [Augmented(first), second]

    stop = kit.At('after_train_iter', step, lambda runner: runner.halt('preempted', save=True))
    train(tmp_path, augmented(0), hooks=[stop])
    with pytest.raises(ConfigError, match='samples that were held out'):
        train(tmp_path, augmented(1))
    assert 'WARNING' not in kit.log_of(train(tmp_path, augmented(0)))


def test_a_split_by_samplers_is_checked_too(tmp_path):
    def by_sampler(subset, batch_size, shuffle):
        return DataLoader(subset.dataset, batch_size, sampler=SubsetRandomSampler(subset.indices))

    train(tmp_path, subsets(0), by_sampler)
    with pytest.raises(ConfigError, match='samples that were held out'):
        train(tmp_path, subsets(1), by_sampler, 3)


class InOrder(BaseDataElement):
    """As a data element is in a process whose hash seed gives its sets this order."""

    def all_keys(self):
        return self.order


@pytest.mark.parametrize('kind', ['dict', 'data element'])
def test_the_order_of_a_batchs_keys_changes_no_fingerprint(kind):
    fields = {'image': POINTS, 'boxes': POINTS + 1, 'label': LABELS, 'flipped': 1 - LABELS}

    def batch(keys):
        if kind == 'dict':
            return {key: fields[key] for key in keys}
        element = InOrder(**fields)
        vars(element)['order'] = keys
        return element

    one, other = batch([*fields]), batch([*fields][::-1])
    assert len(fingerprint_of(one)) == 4 and fingerprint_of(one) == fingerprint_of(other)
    assert row_checksums(one) == row_checksums(other)


def test_other_tags_are_told_from_other_tokens_of_the_same_size():
    ids = torch.randint(1000, (4, 16), generator=torch.Generator().manual_seed(0))
    batch = {'attention_mask': torch.ones_like(ids), 'input_ids': ids, 'labels': ids % 3}
    before = fingerprint_of(batch)
    assert has_other_labels(before, fingerprint_of({**batch, 'labels': 2 - ids % 3}))
    assert not has_other_labels(before, fingerprint_of({**batch, 'input_ids': ids + 1}))
