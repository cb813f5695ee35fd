"""Mixed precision on any device. mmengine's wrapper refuses the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from mmengine import optim

from runner_pkg.distributed.device import Device
from runner_pkg.errors import ConfigError, suggest
from runner_pkg.registry import OPTIM_WRAPPERS


@OPTIM_WRAPPERS.register_module()
class AmpOptimWrapper(optim.AmpOptimWrapper):  # type: ignore[misc]
    """With no `dtype`: bfloat16 on the CPU, and the device's own default elsewhere.

    With 'auto': bfloat16 where the device has it, and else float16.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        loss_scale: str | float | dict[str, Any] = 'dynamic',
        dtype: str | torch.dtype | None = None,
        use_fsdp: bool = False,
        accumulative_counts: int = 1,
        clip_grad: dict[str, Any] | None = None,
    ) -> None:
        optim.OptimWrapper.__init__(self, optimizer, accumulative_counts, clip_grad)
        device = Device(optimizer.param_groups[0]['params'][0].device)
        self.device_type, self._is_auto = device.kind, dtype == 'auto'
        if self._is_auto:
            dtype = 'bfloat16' if device.has_bfloat16 else 'float16'
        if isinstance(dtype, str) and dtype not in self.valid_dtypes:
            raise ConfigError(
                f"there is no dtype '{dtype}'.{suggest(dtype, [*self.valid_dtypes, 'auto'])}"
            )
        self.cast_dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        self._scale_update_param = None
        options: dict[str, Any] = {}
        if isinstance(loss_scale, int | float):
            options['init_scale'] = self._scale_update_param = float(loss_scale)
        elif isinstance(loss_scale, dict):
            options.update(loss_scale)
        elif loss_scale != 'dynamic':
            raise ConfigError(
                f"loss_scale must be 'dynamic', a number or a dict, not {loss_scale!r}."
            )
        # bfloat16 has the range of float32, so it needs no scaling, and no sync to check for it.
        half = (self.cast_dtype or torch.get_autocast_dtype(self.device_type)) == torch.float16
        options.setdefault('enabled', half)
        scaler: Any = torch.GradScaler
        if use_fsdp:
            from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler as scaler
        self._make_scaler = partial(scaler, self.device_type, **options)
        self.loss_scaler = self._make_scaler()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not state_dict.get('loss_scaler'):  # it was saved without scaling
            state_dict.pop('loss_scaler', None)
        elif self._is_auto:  # a run that began in float16 goes on in it
            self.cast_dtype, self.loss_scaler = torch.float16, self._make_scaler(enabled=True)
        super().load_state_dict(state_dict)

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        plain = optim.OptimWrapper.optim_context(self, model)
        with plain, torch.autocast(self.device_type, self.cast_dtype):
            yield
