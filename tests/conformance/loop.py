"""The hand-written loop that the Runner is compared with. It uses nothing of runner_pkg."""

import copy
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

SEED, EPOCHS = 0, 3


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def rank_and_world_size():
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Loop:
    """An update is that of one joined batch: `window` batches of every rank."""

    def __init__(self, job, window=1):
        self.job, self.window, self.steps = job, window, 0
        for module in (job.model, job.loss):
            if isinstance(module, torch.nn.Module):
                module.to(job.device)
        self.optimizers = job.build_optimizers()
        self._pending_weights = {optimizer: [] for optimizer in self.optimizers}

    def train(self):
        job = self.job
        seed_all(SEED + rank_and_world_size()[0])
        for epoch in range(EPOCHS):
            job.train_mode()
            job.before_epoch(epoch)
            for batch in _until_all_ranks_end(_share_of_this_rank(job.train_loader, epoch)):
                self._broadcast_buffers()
                if batch is None:
                    self.update(sum(p.sum() for p in job.model.parameters()), 0)
                else:
                    job.step(self, job.to_device(batch))
                self.steps += 1
            if epoch == EPOCHS - 1:
                for optimizer in self.optimizers:
                    self._apply_gradients(optimizer)
            self._broadcast_buffers()
            job.after_validation(self.validate())

    def update(self, loss, weight, optimizer=None):
        """Add a batch's gradients. Returns whether that filled the window, and made an update."""
        optimizer = optimizer or self.optimizers[0]
        (loss * weight).backward(inputs=_parameters_of(optimizer))
        self._pending_weights[optimizer].append(weight)
        is_full = len(self._pending_weights[optimizer]) == self.window
        if is_full:
            self._apply_gradients(optimizer)
        return is_full

    def _apply_gradients(self, optimizer):
        if weights := self._pending_weights[optimizer]:
            average_gradients(_parameters_of(optimizer), sum(weights))
            optimizer.step()
            optimizer.zero_grad()
            weights.clear()

    @torch.no_grad()
    def validate(self):
        job = self.job
        job.model.eval()
        predictions, targets, total_loss, total_weight = [], [], 0.0, 0
        for batch in map(job.to_device, job.val_loader):
            predictions.append(job.predict(batch).cpu())
            targets.append(job.target(batch).cpu())
            if (loss := job.compute_loss(batch)) is not None:
                total_loss += loss.item() * job.weight(batch)
                total_weight += job.weight(batch)
        metrics = job.metrics(torch.cat(predictions), torch.cat(targets))
        if total_weight:
            metrics['loss'] = total_loss / total_weight
        return metrics

    @torch.no_grad()
    def predict(self):
        job = self.job
        job.model.eval()
        return torch.cat([job.predict(job.to_device(batch)) for batch in job.val_loader]).tolist()

    def _broadcast_buffers(self):
        """As DistributedDataParallel does."""
        if dist.is_initialized():
            for buffer in self.job.model.buffers():
                dist.broadcast(buffer, 0)


def _parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group['params'] if p.requires_grad]


def _until_all_ranks_end(loader):
    """None stands for a batch that only other ranks have."""
    for batch in itertools.chain(loader, itertools.repeat(None)):
        having = torch.tensor(int(batch is not None))
        if dist.is_initialized():
            dist.all_reduce(having)
        if not having:
            return
        yield batch


def average_gradients(parameters, weight):
    """Turn this rank's weighted sum of gradients into the mean over all ranks."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    total = torch.tensor(float(weight))
    if dist.is_initialized():
        for tensor in (total, *gradients):
            dist.all_reduce(tensor)
    for gradient in gradients:
        gradient /= total.item()


def _share_of_this_rank(loader, epoch):
    """torch's samplers give way to a DistributedSampler. Any other loader divides itself."""
    sampler = getattr(loader, 'sampler', None)
    is_plain = type(sampler) in (RandomSampler, SequentialSampler) and loader.batch_size
    is_plain = is_plain and type(loader.batch_sampler) is BatchSampler
    if not (dist.is_initialized() and is_plain):
        return loader
    share = DistributedSampler(loader.dataset, shuffle=type(sampler) is RandomSampler, seed=SEED)
    share.set_epoch(epoch)
    divided = copy.copy(loader)
    vars(divided).update(sampler=share, batch_sampler=BatchSampler(share, loader.batch_size, False))
    return divided
