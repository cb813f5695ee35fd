"""`python shimmed.py SCRIPT ARGS...` runs a script where OpenMMLab has no compiled operators."""

import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import importlib_metadata
import torch


class MissingOperators(ModuleType):
    def __getattr__(self, name):
        if name.startswith('__'):
            raise AttributeError(name)

        def refuse(*args, **kwargs):
            raise NotImplementedError(f'mmcv-lite has no compiled operator {name}')

        return refuse


def without_transformers(name, find=importlib_metadata.distribution):
    if name == 'transformers':
        raise importlib_metadata.PackageNotFoundError(name)
    return find(name)


# mmpretrain's models cannot be imported at all beside a current transformers, which is optional.
importlib_metadata.distribution = without_transformers
sys.modules['transformers'] = None
# Current setuptools has no such module, and `_base_=['package::...']` must not need it.
sys.modules['pkg_resources'] = None
# torchvision's own library does not load beside the CPU build of torch.
for operator in ('nms', 'qnms'):
    schema = '(Tensor dets, Tensor scores, float iou_threshold) -> Tensor'
    torch.library.define(f'torchvision::{operator}', schema)
sys.modules['mmcv._ext'] = MissingOperators('mmcv._ext')
sys.modules['mmcv._ext'].__spec__ = ModuleSpec('mmcv._ext', None)

del sys.argv[0]
runpy.run_path(sys.argv[0], run_name='__main__')
