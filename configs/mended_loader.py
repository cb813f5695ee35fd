# slow_loader.py, with the line mended that the diagnosis names. `make demo` verifies it.
import numpy as np

from runner_pkg.examples.images import ElasticDistortion


class MendedDistortion(ElasticDistortion):
    def blur(self, field, reach):
        """The sum over a window is the difference of two running sums."""
        for _ in range(2):
            wrapped = np.concatenate([field[..., -reach - 1 :], field, field[..., :reach]], -1)
            sums = wrapped.cumsum(-1)
            field = (sums[..., 2 * reach + 1 :] - sums[..., : -2 * reach - 1]).swapaxes(1, 2)
        return field


_base_ = 'slow_loader.py'

train_dataloader = dict(dataset=dict(transforms=[dict(type=MendedDistortion, passes=2)]))
