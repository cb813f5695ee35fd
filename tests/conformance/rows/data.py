"""Rows about datasets and loaders."""

import json
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from runner_pkg.hooks import Hook
from tests.conformance.job import Job, OwnLossJob, SampleCount, mlp
from tests.conformance.loop import rank_and_world_size
from tests.conformance.samples import BATCH_SIZE, FEATURES, NOTE, TOKEN, TRAIN_SIZE, pairs, points


class Augmented(Dataset):
    def __init__(self):
        self.pairs = pairs('train')

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        point, label = self.pairs[index]
        return point + 0.1 * (torch.randn(FEATURES) + np.random.rand() + random.random()), label


class RandomTransforms(Job):
    """They draw from the global generators of torch, numpy and Python."""

    workers = 0

    def build_loader(self, split):
        if split == 'val':
            return super().build_loader(split)
        return DataLoader(Augmented(), BATCH_SIZE, shuffle=True, num_workers=self.workers)


class RandomTransformsInWorkers(RandomTransforms):
    workers = 2


class ScalingLoader(DataLoader):
    def __iter__(self):
        for inputs, labels in super().__iter__():
            yield 2 * inputs, labels


class LoaderSubclass(Job):
    """It has an `__iter__` of its own, as MONAI's, timm's and accelerate's have."""

    def build_loader(self, split):
        return ScalingLoader(self.build_dataset(split), BATCH_SIZE, shuffle=split == 'train')


class ShuffledStream(IterableDataset):
    """It has neither a length nor a `state_dict`, and gives each rank its share."""

    def __init__(self):
        self.pairs, self.epoch = pairs('train'), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rank, world_size = rank_and_world_size()
        generator, buffer = random.Random(self.epoch), []
        for pair in self.pairs[rank::world_size]:
            buffer.append(pair)
            if len(buffer) == 8:
                yield buffer.pop(generator.randrange(8))
        generator.shuffle(buffer)
        yield from buffer


class ShuffleBuffer(Job):
    counts_steps = True

    def build_loader(self, split):
        if split == 'val':
            return super().build_loader(split)
        return DataLoader(ShuffledStream(), BATCH_SIZE)

    def before_epoch(self, epoch):
        self.train_loader.dataset.set_epoch(epoch)


class GlobalShuffle(ShuffledStream):
    """It draws from torch's global generator, between the model's own draws."""

    def __iter__(self):
        rank, world_size = rank_and_world_size()
        left = self.pairs[rank::world_size]
        while left:
            yield left.pop(torch.randint(min(8, len(left)), ()))


class StreamBesideDropout(Job):
    def build_model(self):
        return nn.Sequential(nn.Dropout(0.1), *mlp())

    def build_loader(self, split):
        if split == 'val':
            return super().build_loader(split)
        return DataLoader(GlobalShuffle(), BATCH_SIZE)


class UnevenShares(Job):
    """Of two ranks, the first has one batch and the second three."""

    def build_dataset(self, split):
        rank, world_size = rank_and_world_size()
        return pairs(split) if world_size == 1 else [pairs(split)[:4], pairs(split)[4:]][rank]

    def build_loader(self, split):
        loader = DataLoader(self.build_dataset(split), BATCH_SIZE)
        return list(loader) if split == 'train' else loader


class Reader(IterableDataset):
    """It saves its place, as torchdata's manual shows. Each rank would read all of it."""

    def __init__(self, split):
        self.pairs, self.place, self.start = pairs(split), 0, 0

    def __len__(self):
        return len(self.pairs)

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < len(self.pairs):
            self.place += 1
            yield self.pairs[self.place - 1]

    def state_dict(self):
        return {'place': self.place}

    def load_state_dict(self, state):
        self.start = state['place']


class StreamWithState(Job):
    def build_loader(self, split):
        return DataLoader(Reader(split), BATCH_SIZE)


class Batches(IterableDataset):
    """Its length counts batches. For training, it gives each rank its share."""

    def __init__(self, split):
        rank, world_size = rank_and_world_size() if split == 'train' else (0, 1)
        self.inputs, self.labels = (field[rank::world_size] for field in points(split))

    def __len__(self):
        return len(self.labels.split(BATCH_SIZE))

    def __iter__(self):
        return zip(self.inputs.split(BATCH_SIZE), self.labels.split(BATCH_SIZE), strict=True)


class WholeBatches(Job):
    def build_loader(self, split):
        return DataLoader(Batches(split), batch_size=None)


def collate_records(records):
    inputs = torch.tensor([record['features'] for record in records])
    return inputs, torch.tensor([record['label'] for record in records])


class ListOfDicts(Job):
    """Records as read from a JSON file, in a loader that is given as a dict."""

    def build_dataset(self, split):
        return [dict(note=NOTE, features=x.tolist(), label=int(y)) for x, y in pairs(split)]

    def build_loader(self, split):
        return DataLoader(self.build_dataset(split), BATCH_SIZE, collate_fn=collate_records)

    def config(self):
        loader = dict(batch_size=BATCH_SIZE, shuffle=False, collate_fn=collate_records)
        return dict(
            super().config(),
            train_dataloader=dict(loader, dataset=self.train_loader.dataset),
            val_dataloader=dict(loader, dataset=self.val_loader.dataset),
        )


class Remote(Dataset):
    """It stands for a dataset that logs in to a server, and keeps what it has fetched."""

    def __init__(self, split):
        self.split = split
        self.cache, self.headers = [None] * len(pairs(split)), {'Authorization': ''}

    def __len__(self):
        return len(self.cache)

    def __getitem__(self, index):
        if self.cache[index] is None:
            self.headers['Authorization'] = f'Bearer {TOKEN}'
            point, label = pairs(self.split)[index]
            self.cache[index] = json.dumps([NOTE, point.tolist(), int(label)])
        _, features, label = json.loads(self.cache[index])
        return torch.tensor(features), label


class CacheAndToken(Job):
    def build_dataset(self, split):
        return Remote(split)


class Pool(Dataset):
    def __init__(self):
        self.inputs, self.labels = points('train', size=32)
        self.size = TRAIN_SIZE

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]

    def grow(self):
        self.size = min(self.size + BATCH_SIZE, len(self.labels))


class GrowHook(Hook):
    def after_train_epoch(self, runner):
        runner.train_dataloader.dataset.grow()


class GrowingDataset(Job):
    """As in a curriculum or in active learning: its epochs have 4, 5 and 6 batches."""

    def build_dataset(self, split):
        return Pool() if split == 'train' else super().build_dataset(split)

    def config(self):
        return dict(super().config(), custom_hooks=[GrowHook()])

    def after_validation(self, metrics):
        self.train_loader.dataset.grow()


@dataclass
class Graphs:
    inputs: torch.Tensor
    labels: torch.Tensor

    def __len__(self):
        return len(self.labels)


def collate_graphs(samples):
    return Graphs(*default_collate(samples))


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, graphs):
        logits = self.net(graphs.inputs)
        return {'loss': F.cross_entropy(logits, graphs.labels), 'logits': logits}


class DataclassBatch(OwnLossJob):
    """A batch is one object, with its fields as attributes."""

    def build_model(self):
        return GraphClassifier()

    def build_loader(self, split):
        dataset = self.build_dataset(split)
        return DataLoader(dataset, BATCH_SIZE, shuffle=split == 'train', collate_fn=collate_graphs)

    def config(self):
        return dict(super().config(), val_evaluator=SampleCount())

    def to_device(self, batch):
        return Graphs(batch.inputs.to(self.device), batch.labels.to(self.device))

    def forward(self, batch):
        return self.model(batch)

    def target(self, batch):
        return batch.labels

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


def two_crops_of_each(samples):
    """In the last batch, the axis after the crops is as long as the batch's indices."""
    inputs, labels = default_collate(samples)
    crops = torch.cat([inputs, 0.5 * inputs])
    return crops[:, None].expand(-1, TRAIN_SIZE % BATCH_SIZE, -1), labels.repeat(2)


class MeanOverChannels(nn.Module):
    def forward(self, crops):
        return crops.mean(1)


class SeveralCropsOfEachItem(Job):
    """As MONAI's samplers of patches make them. No cross-entropy shows what the mean is over."""

    def build_model(self):
        return nn.Sequential(MeanOverChannels(), mlp())

    def build_loss(self):
        return lambda scores, labels: (scores[:, 0] - labels).square().mean()

    def build_loader(self, split):
        if split == 'val':
            inputs = [(point[None], label) for point, label in self.build_dataset(split)]
            return DataLoader(inputs, BATCH_SIZE)
        dataset = self.build_dataset(split)
        return DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=two_crops_of_each)
