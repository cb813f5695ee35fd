"""Turns NPUProfilerHook's arguments into a torch_npu profiler.

torch_npu prints a bad argument and carries on with a default, so each is checked here first.
"""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from runner_pkg.errors import ConfigError, suggest


class MissingTorchNPU(ConfigError, ImportError):
    """Also an ImportError, which is what code written against mmengine catches."""


@dataclass(frozen=True)
class Options:
    """The arguments that only `torch_npu.profiler` understands."""

    profiler_level: str = 'Level0'
    aic_metrics: str | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False

    def check(self, api: Any) -> None:
        _member('profiler_level', api.ProfilerLevel, self.profiler_level)
        if self.aic_metrics is not None:
            _member('aic_metrics', api.AiCMetrics, self.aic_metrics)
            if self.profiler_level not in ('Level1', 'Level2'):
                raise ConfigError(
                    f'aic_metrics are not collected at {self.profiler_level}. '
                    "Set profiler_level='Level1'."
                )

    def profiler(self, api: Any, folder: Path, worker: str, warmup: int, steps: int) -> Any:
        """A profiler to enter at once: one that is dropped unused stops itself, with warnings."""
        experimental = {'profiler_level': getattr(api.ProfilerLevel, self.profiler_level)}
        # The default, PipeUtilization, draws a warning at Level0. Early releases lack AiCoreNone.
        metrics = self.aic_metrics or 'AiCoreNone'
        if hasattr(api.AiCMetrics, metrics):
            experimental['aic_metrics'] = getattr(api.AiCMetrics, metrics)
        return api.profile(
            activities=[api.ProfilerActivity.CPU, api.ProfilerActivity.NPU],
            # By keyword, because `active` comes second here and third in torch's schedule.
            schedule=api.schedule(wait=0, warmup=warmup, active=steps, repeat=1),
            on_trace_ready=api.tensorboard_trace_handler(dir_name=str(folder), worker_name=worker),
            record_shapes=bool(self.record_shapes),
            profile_memory=bool(self.profile_memory),
            with_stack=bool(self.with_stack),
            experimental_config=api._ExperimentalConfig(**experimental),
        )


def torch_npu() -> Any:
    try:
        return import_module('torch_npu')
    except ImportError as error:
        raise MissingTorchNPU(
            f'NPUProfilerHook cannot import torch_npu ({error}). Install the Ascend CANN toolkit, '
            'then `pip install torch-npu` in the version that matches your torch. '
            'On a CPU or a GPU, use ProfilerHook.'
        ) from error


def profiler_api() -> Any:
    """`torch_npu.profiler`, or None in a release that has only `torch_npu.npu.profile`."""
    package = torch_npu()
    api = getattr(package, 'profiler', None)
    if hasattr(api, 'profile'):
        return api
    if hasattr(getattr(package, 'npu', None), 'profile'):
        return None
    raise MissingTorchNPU('This torch_npu has no profiler. Run `pip install -U torch-npu`.')


def _member(argument: str, constants: Any, name: object) -> None:
    names = [each for each in dir(constants) if not each.startswith('_')]
    if name not in names:
        raise ConfigError(f'{argument} cannot be {name!r}.{suggest(str(name), names)}')
