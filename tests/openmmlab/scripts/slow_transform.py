"""A slow transform. Importing this puts the process on the fake clock."""

from mmcv.transforms import BaseTransform
from mmpretrain.registry import TRANSFORMS

from tests import clock

clock.install()
clock.batches_from_workers_take(16 * 0.015).start()


@TRANSFORMS.register_module()
class Dawdle(BaseTransform):
    def transform(self, results):
        clock.sleep(0.015)
        return results
