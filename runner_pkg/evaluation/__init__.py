"""Metrics. Importing this package registers them all."""

from runner_pkg.evaluation.accuracy import Accuracy
from runner_pkg.evaluation.top_n import TopN
from runner_pkg.evaluation.torch_metric import TorchMetric

__all__ = ['Accuracy', 'TopN', 'TorchMetric']
