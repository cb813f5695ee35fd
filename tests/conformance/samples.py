"""The made-up data of the rows. It is the same in every process, and draws no global number."""

import struct

import torch

BATCH_SIZE = 6
TRAIN_SIZE, VAL_SIZE = 20, 14  # 4 and 3 batches, of which the last is short
STEPS_PER_EPOCH = 4  # on one rank
FEATURES, CLASSES, VOCABULARY, LENGTH = 4, 3, 16, 8
NOTE = 'Patient Zed Madeup has a cough'
TOKEN = 'made-up-0000-token'

_generator = torch.Generator().manual_seed(1)
_POINTS = torch.randn(64, FEATURES, generator=_generator)
_SEQUENCES = torch.randint(1, VOCABULARY, (64, LENGTH), generator=_generator)


def _part(tensor, split, size):
    if split == 'train':
        return tensor[: size or TRAIN_SIZE].clone()
    return tensor[-VAL_SIZE:].clone()


def points(split, size=None):
    """The inputs and the classes of 'train' or 'val'."""
    inputs = _part(_POINTS, split, size)
    return inputs, inputs[:, :CLASSES].argmax(1)


def pairs(split):
    return list(zip(*points(split), strict=True))


def sequences(split):
    """Dicts of `input_ids` and `labels`. The labels are padded with -100 to unequal degrees."""
    records = []
    for index, tokens in enumerate(_part(_SEQUENCES, split, None)):
        labels = tokens.clone()
        labels[2 + index % 7 :] = -100
        records.append({'input_ids': tokens, 'labels': labels})
    return records


def traces():
    """The bytes that give a sample or the secret away in a file, and what each is."""
    found = {NOTE.encode(): "a sample's text", TOKEN.encode(): 'the secret'}
    for row in (*_POINTS, *_SEQUENCES):
        found[row.numpy().tobytes()] = 'a sample as a tensor'
    for value in _POINTS[:, 0].tolist():
        found[struct.pack('>d', value)] = 'a sample as pickled numbers'
        found[repr(value).encode()] = 'a sample as printed numbers'
    return found
