"""Hooks, one to a file. Importing this package registers them all."""

from runner_pkg.hooks.base import Hook
from runner_pkg.hooks.checkpoint_hook import CheckpointHook
from runner_pkg.hooks.cprofile_hook import CProfileHook
from runner_pkg.hooks.diagnosis_hook import DiagnosisHook
from runner_pkg.hooks.dist_sampler_seed_hook import DistSamplerSeedHook
from runner_pkg.hooks.ema_hook import EMAHook
from runner_pkg.hooks.export_hook import ExportHook
from runner_pkg.hooks.iter_timer_hook import IterTimerHook
from runner_pkg.hooks.logger_hook import LoggerHook
from runner_pkg.hooks.mlflow_hook import MLflowHook
from runner_pkg.hooks.model_complexity_hook import ModelComplexityHook
from runner_pkg.hooks.npu_profiler_hook import NPUProfilerHook
from runner_pkg.hooks.param_scheduler_hook import ParamSchedulerHook
from runner_pkg.hooks.print_report_hook import PrintReportHook
from runner_pkg.hooks.profiler_hook import ProfilerHook
from runner_pkg.hooks.progress_bar_hook import ProgressBarHook
from runner_pkg.hooks.runtime_info_hook import RuntimeInfoHook
from runner_pkg.hooks.sink_hook import SinkHook
from runner_pkg.hooks.stop_by_threshold_hook import StopByThresholdHook
from runner_pkg.hooks.tensorboard_hook import TensorboardHook
from runner_pkg.hooks.top_k_checkpoint_hook import TopKCheckpointHook
from runner_pkg.hooks.visdom_hook import VisdomHook
from runner_pkg.hooks.wandb_hook import WandbHook

__all__ = [
    'CProfileHook',
    'CheckpointHook',
    'DiagnosisHook',
    'DistSamplerSeedHook',
    'EMAHook',
    'ExportHook',
    'Hook',
    'IterTimerHook',
    'LoggerHook',
    'MLflowHook',
    'ModelComplexityHook',
    'NPUProfilerHook',
    'ParamSchedulerHook',
    'PrintReportHook',
    'ProfilerHook',
    'ProgressBarHook',
    'RuntimeInfoHook',
    'SinkHook',
    'StopByThresholdHook',
    'TensorboardHook',
    'TopKCheckpointHook',
    'VisdomHook',
    'WandbHook',
]
