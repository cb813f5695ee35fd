"""A small transformer that tags tokens. Its argument names one change to make."""

import math
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

RIGHT = (
    *('fused_attention', 'einsum', 'own_layer_norm', 'fused_adam', 'foreach_adam', 'pad_less'),
    *('ignore_index', 'labelled_only', 'recompute', 'worker', 'one_projection', 'renamed'),
    *('own_clipping', 'two_halves', 'closure', 'no_loader', 'zero_gradients', 'own_gelu'),
)
WRONG = (
    *('lost_mask', 'lost_scale', 'padding_in_loss', 'detached_branch', 'tanh_gelu', 'unbiased'),
    *('lost_decay', 'other_beta', 'lost_clipping', 'late_schedule', 'drop_last', 'lost_dropout'),
)
CHANGE = sys.argv[1] if sys.argv[1:] else ''
WIDTH, HEADS, LENGTH = 32, 4, 16


def normalise(norm, x):
    if CHANGE not in ('own_layer_norm', 'unbiased'):
        return norm(x)
    variance = x.var(-1, keepdim=True, unbiased=CHANGE == 'unbiased')
    return (x - x.mean(-1, keepdim=True)) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias


def gelu(x):
    if CHANGE == 'own_gelu':
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
    return functional.gelu(x, approximate='tanh' if CHANGE == 'tanh_gelu' else 'none')


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def attend(self, x, mask):
        if CHANGE == 'one_projection':
            weight = torch.cat([part.weight for part in self.parts])
            bias = torch.cat([part.bias for part in self.parts])
            projected = functional.linear(x, weight, bias).chunk(3, -1)
        else:
            projected = [part(x) for part in self.parts]
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in projected)
        if CHANGE in ('fused_attention', 'lost_mask', 'lost_scale'):
            given = None if CHANGE == 'lost_mask' else mask[:, None, None]
            scale = 1.0 if CHANGE == 'lost_scale' else None
            return functional.scaled_dot_product_attention(q, k, v, given, scale=scale)
        scores = torch.einsum('bhid,bhjd->bhij', q, k) if CHANGE == 'einsum' else q @ k.mT
        scores = (scores / math.sqrt(q.shape[-1])).masked_fill(~mask[:, None, None], -math.inf)
        return scores.softmax(-1) @ v

    def forward(self, x, mask):
        x = x + self.attend(normalise(self.first_norm, x), mask).transpose(1, 2).flatten(2)
        given = x.detach() if CHANGE == 'detached_branch' else x
        return x + self.down(gelu(self.up(normalise(self.second_norm, given))))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, WIDTH)
        self.add_module('layers' if CHANGE == 'renamed' else 'blocks', nn.ModuleList())
        self.stack().extend(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, 5)

    def stack(self):
        return self.layers if CHANGE == 'renamed' else self.blocks

    def forward(self, ids, tags, kept):
        mask, x = ids > 0, self.words(ids) * kept
        for block in self.stack():
            if CHANGE == 'recompute':
                x = checkpoint(block, x, mask, use_reentrant=False)
            else:
                x = block(x, mask)
        if CHANGE == 'labelled_only':
            return functional.cross_entropy(self.head(x[mask]), tags[mask], reduction='sum')
        scores = self.head(x).transpose(1, 2)
        if CHANGE == 'ignore_index':
            return functional.cross_entropy(scores, tags.masked_fill(~mask, -100), reduction='sum')
        losses = functional.cross_entropy(scores, tags, reduction='none')
        return (losses if CHANGE == 'padding_in_loss' else losses * mask).sum()


def batches_of(ids):
    if CHANGE == 'no_loader':
        return list(ids.split(8))
    # With a generator of its own, a loader leaves the global one as `no_loader` does.
    options = dict(drop_last=CHANGE == 'drop_last', num_workers=int(CHANGE == 'worker'))
    return DataLoader(ids, 8, generator=torch.Generator(), **options)


def clip(parameters):
    if CHANGE == 'own_clipping':
        norm = torch.cat([each.grad.flatten() for each in parameters]).norm()
        for each in parameters:
            each.grad *= min(1, 0.6 / (norm + 1e-6))
    elif CHANGE != 'lost_clipping':
        nn.utils.clip_grad_norm_(parameters, 0.6)


def main():
    torch.set_num_threads(1)
    ids = torch.randint(1, 50, (60, LENGTH))
    ids[torch.arange(LENGTH) >= torch.randint(4, 12, (60, 1))] = 0
    model = Tagger()
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=1e-3,
        betas=(0.9, 0.99 if CHANGE == 'other_beta' else 0.999),
        weight_decay=0 if CHANGE == 'lost_decay' else 0.01,
        **{'fused_adam': {'fused': True}, 'foreach_adam': {'foreach': True}}.get(CHANGE, {}),
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def gradients(batch):
        optimizer.zero_grad(set_to_none=CHANGE != 'zero_gradients')
        kept = functional.dropout(torch.ones(len(batch), 1, WIDTH), 0.1, CHANGE != 'lost_dropout')
        if CHANGE == 'pad_less':
            batch = batch[:, : (batch > 0).sum(1).max()]
        for rows in torch.arange(len(batch)).chunk(2 if CHANGE == 'two_halves' else 1):
            (model(batch[rows], batch[rows] % 5, kept[rows]) / (batch > 0).sum()).backward()
        clip(list(model.parameters()))

    for _ in range(3):
        for batch in batches_of(ids):
            if CHANGE == 'closure':
                optimizer.step(lambda batch=batch: gradients(batch))
            else:
                gradients(batch)
                optimizer.step()
            if CHANGE != 'late_schedule':
                schedule.step()
        if CHANGE == 'late_schedule':
            schedule.step()


if __name__ == '__main__':
    main()
