"""Rows on other libraries' loaders and streams. Each is run with no workers and with two."""

import io
import os
import random
import tarfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.conformance.job import Job, OwnLossJob, SampleCount, mlp
from tests.conformance.loop import SEED, rank_and_world_size
from tests.conformance.rows.data import collate_records
from tests.conformance.samples import BATCH_SIZE, CLASSES, FEATURES, NOTE, pairs

# Runs start in folders of their own, beside what `prepare` has written.
PREPARED = Path('..', 'prepared')


class LoaderJob(Job):
    """Its model has dropout, so that the loader and the step share torch's generator."""

    slow = True
    workers = 0

    def build_model(self):
        return nn.Sequential(nn.Dropout(0.1), *mlp())

    def build_loader(self, split):
        return self.build_train_loader() if split == 'train' else super().build_loader(split)


def records():
    return [dict(note=NOTE, features=x.tolist(), label=int(y)) for x, y in pairs('train')]


def rank_sampler(dataset):
    rank, world_size = rank_and_world_size()
    return DistributedSampler(dataset, world_size, rank, seed=SEED)


class TorchdataLoader(LoaderJob):
    imports = ('torchdata.stateful_dataloader',)
    slow = False

    def build_loader(self, split):
        from torchdata.stateful_dataloader import StatefulDataLoader
        from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

        dataset = self.build_dataset(split)
        if split == 'val':
            return StatefulDataLoader(dataset, BATCH_SIZE)
        rank, world_size = rank_and_world_size()
        sampler = StatefulDistributedSampler(dataset, world_size, rank)
        return StatefulDataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=self.workers)

    def before_epoch(self, epoch):
        self.train_loader.sampler.set_epoch(epoch)


def write_shard(path, samples):
    with tarfile.open(path, 'w') as shard:
        for index, (point, label) in enumerate(samples):
            array = io.BytesIO()
            np.save(array, point.numpy())
            for suffix, content in (('npy', array.getvalue()), ('cls', b'%d' % label)):
                member = tarfile.TarInfo(f'{index}.{suffix}')
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


class Webdataset(LoaderJob):
    """Four shards with a shuffle buffer, in a WebLoader. It has no length and keeps no place."""

    imports = ('webdataset',)

    @staticmethod
    def prepare(folder):
        for number in range(4):
            write_shard(folder / f'{number}.tar', pairs('train')[number::4])

    def build_train_loader(self):
        import webdataset as wds

        shards = [str(PREPARED / f'{number}.tar') for number in range(4)]
        dataset = wds.WebDataset(shards, shardshuffle=False, nodesplitter=wds.split_by_node)
        dataset = dataset.compose(wds.detshuffle(8, initial=8, seed=SEED))
        dataset = dataset.decode().to_tuple('npy', 'cls')
        return wds.WebLoader(dataset, batch_size=BATCH_SIZE, num_workers=self.workers)


def shuffled_stream():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    stream = Dataset.from_list(records()).to_iterable_dataset(num_shards=4)
    return split_dataset_by_node(stream, *rank_and_world_size()).shuffle(seed=SEED, buffer_size=8)


class DatasetsStream(LoaderJob):
    """A stream of Hugging Face's. Its `state_dict` lacks the samples in its shuffle buffer."""

    imports = ('datasets', 'datasets.distributed')

    def build_train_loader(self):
        stream = shuffled_stream()
        return DataLoader(stream, BATCH_SIZE, collate_fn=collate_records, num_workers=self.workers)

    def before_epoch(self, epoch):
        self.train_loader.dataset.set_epoch(epoch)


class Packed(IterableDataset):
    """It joins documents of 3 to 5 numbers and cuts them into rows, as for a language model."""

    def __init__(self, documents):
        self.documents = documents

    def set_epoch(self, epoch):
        self.documents.set_epoch(epoch)

    def __iter__(self):
        rest = []
        for document in self.documents:
            rest += (document['features'] * 2)[: 3 + document['label']]
            while len(rest) >= FEATURES:
                row, rest = torch.tensor(rest[:FEATURES]), rest[FEATURES:]
                yield row, row[:CLASSES].argmax()


class DatasetsPacked(LoaderJob):
    imports = DatasetsStream.imports

    def build_train_loader(self):
        return DataLoader(Packed(shuffled_stream()), BATCH_SIZE, num_workers=self.workers)

    def before_epoch(self, epoch):
        self.train_loader.dataset.set_epoch(epoch)


class Litdata(LoaderJob):
    """Its own loader counts the epochs, divides the chunks and saves its place."""

    imports = ('litdata',)

    @staticmethod
    def prepare(folder):
        from litdata.streaming import Cache

        cache = Cache(str(folder), chunk_size=5)
        for index, pair in enumerate(pairs('train')):
            cache[index] = pair[0], int(pair[1])
        cache.done()
        cache.merge()

    def build_train_loader(self):
        from litdata import StreamingDataLoader, StreamingDataset

        dataset = StreamingDataset(str(PREPARED.resolve()), shuffle=True, seed=SEED)
        return StreamingDataLoader(dataset, batch_size=5, num_workers=self.workers)


class MosaicStreaming(LoaderJob):
    """It counts the epochs in shared memory, and only its own loader can save its place."""

    imports = ('streaming',)

    @staticmethod
    def prepare(folder):
        from streaming import MDSWriter

        columns = dict(features='ndarray:float32', label='int')
        with MDSWriter(out=str(folder), columns=columns) as writer:
            for point, label in pairs('train'):
                writer.write(dict(features=point.numpy(), label=int(label)))

    def build_train_loader(self):
        from streaming import StreamingDataLoader, StreamingDataset

        rank, world_size = map(str, rank_and_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank)
        os.environ.update(WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size)
        if world_size == '1':
            del os.environ['WORLD_SIZE']
        dataset = StreamingDataset(local=str(PREPARED.resolve()), shuffle=True, batch_size=5)
        return StreamingDataLoader(dataset, 5, collate_fn=collate_arrays, num_workers=self.workers)


def collate_arrays(samples):
    return collate_records(
        [{**sample, 'features': sample['features'].tolist()} for sample in samples]
    )


class GraphNet(nn.Module):
    def __init__(self):
        from torch_geometric.nn import GraphConv

        super().__init__()
        self.convolution, self.head = GraphConv(FEATURES, 8), nn.Linear(8, CLASSES)

    def forward(self, graphs):
        from torch_geometric.nn import global_mean_pool

        nodes = self.convolution(graphs.x, graphs.edge_index).tanh()
        logits = self.head(global_mean_pool(nodes, graphs.batch, graphs.num_graphs))
        return {'loss': F.cross_entropy(logits, graphs.y), 'logits': logits}


class TorchGeometric(OwnLossJob):
    """Graphs of 2 to 4 nodes, so that a batch has more rows than samples."""

    imports = ('torch_geometric.loader', 'torch_geometric.nn')
    slow = True
    workers = 0

    def build_model(self):
        return GraphNet()

    def build_loader(self, split):
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader

        graphs = []
        for point, label in pairs(split):
            nodes = torch.arange(2 + label)
            edges = torch.stack([nodes, nodes.roll(1)])
            graphs.append(Data(x=point + nodes[:, None], edge_index=edges, y=label[None]))
        return DataLoader(graphs, BATCH_SIZE, shuffle=split == 'train', num_workers=self.workers)

    def config(self):
        return dict(super().config(), val_evaluator=SampleCount())

    def to_device(self, batch):
        return batch.to(self.device)

    def forward(self, batch):
        return self.model(batch)

    def target(self, batch):
        return batch.y

    def metrics(self, predictions, targets):
        return {'count/samples': len(targets)}


def as_plain_pair(sample):
    return sample['image'].as_subclass(torch.Tensor), sample['label']


class Monai(LoaderJob):
    """A transform with a generator of its own, in MONAI's loader, which seeds it in workers."""

    imports = ('monai.data', 'monai.transforms')

    def build_dataset(self, split):
        from monai.data import Dataset, set_track_meta
        from monai.transforms import Compose, RandGaussianNoised

        if split == 'val':
            return super().build_dataset(split)
        set_track_meta(False)
        samples = [dict(image=point, label=label) for point, label in pairs(split)]
        return Dataset(samples, Compose([RandGaussianNoised('image', prob=1), as_plain_pair]))

    def build_train_loader(self):
        from monai.data import DataLoader

        dataset = self.build_dataset('train')
        sampler = rank_sampler(dataset)
        return DataLoader(dataset, self.workers, batch_size=BATCH_SIZE, sampler=sampler)

    def before_epoch(self, epoch):
        self.train_loader.sampler.set_epoch(epoch)


class MonaiThreads(LoaderJob):
    """A thread reads ahead."""

    imports = Monai.imports

    def build_train_loader(self):
        from monai.data import ThreadDataLoader

        options = dict(batch_size=BATCH_SIZE, num_workers=self.workers, shuffle=True)
        return ThreadDataLoader(self.build_dataset('train'), **options)


class TimmLoader(LoaderJob):
    """One iterator serves all epochs, and its workers read ahead into the next."""

    imports = ('timm.data.loader',)

    def build_train_loader(self):
        from timm.data.loader import MultiEpochsDataLoader

        dataset = self.build_dataset('train')
        sampler = rank_sampler(dataset) if torch.distributed.is_initialized() else None
        options = dict(sampler=sampler, shuffle=sampler is None, num_workers=self.workers)
        return MultiEpochsDataLoader(dataset, BATCH_SIZE, **options)


class AccelerateLoader(LoaderJob):
    """accelerate divides the batches among the ranks, pads them, and reads one ahead."""

    imports = ('accelerate.data_loader',)

    def build_loader(self, split):
        from accelerate.data_loader import prepare_data_loader

        options = dict(shuffle=split == 'train', num_workers=self.workers)
        loader = DataLoader(self.build_dataset(split), BATCH_SIZE, **options)
        rank, world_size = rank_and_world_size()
        return prepare_data_loader(
            loader, num_processes=world_size, process_index=rank, use_seedable_sampler=True
        )

    def before_epoch(self, epoch):
        self.train_loader.set_epoch(epoch)


class BudgetSampler:
    """Batches of up to 24 tokens. Their number differs between epochs, and between ranks."""

    def __init__(self, lengths):
        self.lengths, self.epoch = lengths, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order, batches = list(range(len(self.lengths))), [[]]
        random.Random(self.epoch).shuffle(order)
        for index in order:
            if sum(self.lengths[i] for i in (*batches[-1], index)) > 24:
                batches.append([])
            batches[-1].append(index)
        rank, world_size = rank_and_world_size()
        return iter(batches[rank::world_size])

    def __len__(self):
        return sum(1 for _ in iter(self))


class TokenBudget(LoaderJob):
    slow = False

    def build_train_loader(self):
        sampler = BudgetSampler([1 + index * 5 % 8 for index in range(20)])
        return DataLoader(
            self.build_dataset('train'), batch_sampler=sampler, num_workers=self.workers
        )

    def before_epoch(self, epoch):
        self.train_loader.batch_sampler.set_epoch(epoch)


# By the names that the manual gives them.
LIBRARY_ROWS = {
    Webdataset: 'WebDataset, with `detshuffle`',
    DatasetsStream: 'A shuffled stream of Hugging Face',
    DatasetsPacked: 'The same, packed by a generator',
    Litdata: "LitData's `StreamingDataLoader`",
    MosaicStreaming: "Mosaic's `StreamingDataLoader`",
    TorchdataLoader: "torchdata's `StatefulDataLoader`",
    TorchGeometric: "torch_geometric's `DataLoader`",
    Monai: "MONAI's `DataLoader`",
    MonaiThreads: "MONAI's `ThreadDataLoader`",
    TimmLoader: "timm's `MultiEpochsDataLoader`",
    AccelerateLoader: 'A loader that accelerate has prepared',
    TokenBudget: 'A batch sampler with a budget of tokens',
}
for _row in LIBRARY_ROWS:  # as names of this module, since the runs get them by pickle
    _name = f'{_row.__name__}InWorkers'
    globals()[_name] = type(_name, (_row,), dict(workers=2, slow=True, __module__=__name__))
del _row
