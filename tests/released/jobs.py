"""The configs of the runs in tests/fixtures, which a release stopped by SIGTERM in step 7."""

import torch

from runner_pkg.hooks import Hook
from tests import kit


class Damaged(kit.Points):
    def __getitem__(self, index):
        if index == 11:
            raise OSError('damaged')
        return super().__getitem__(index)


class Anneal(Hook):
    """Its state is in a plain attribute."""

    def __init__(self):
        self.rate = 0.3

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.rate *= 0.9
        with torch.no_grad():
            runner.model[4].weight.mul_(1 - self.rate / 10)


def _config(work_dir, **keys):
    cfg = kit.config(work_dir, **keys)
    cfg['default_hooks']['checkpoint']['by_epoch'] = True
    return cfg


def plain(work_dir):
    return _config(work_dir, workers=1)


def with_much_state(work_dir):
    cfg = _config(work_dir, noisy=False, skip_bad=2)
    cfg['train_dataloader']['dataset'] = dict(type=Damaged)
    optimizer = dict(type='SGD', lr=0.01, momentum=0.9)
    cfg['optim_wrapper'] = dict(optimizer=optimizer, accumulative_counts=2)
    cfg['param_scheduler'] = dict(type='torch.optim.lr_scheduler.OneCycleLR', max_lr=0.05)
    cfg['param_scheduler']['total_steps'] = 8
    cfg['default_hooks']['checkpoint'].update(save_best='loss', max_keep_ckpts=2)
    cfg['default_hooks']['logger']['interval'] = 4
    cfg['custom_hooks'] = [
        dict(type=Anneal),
        dict(type='EMAHook', momentum=0.5),
        dict(type='TopKCheckpointHook', monitor='loss', k=2),
        dict(type='PrintReportHook', by_epoch=False, interval=3),
    ]
    return cfg


JOBS = {'format_1': plain, 'format_1_98e871a': with_much_state}
