"""The training and evaluation loops, and the steps that they take. Importing registers them."""

from runner_pkg.loops.evaluation import TestLoop, ValLoop
from runner_pkg.loops.plain_step import PlainStep
from runner_pkg.loops.steps import Evaluated, ModelStep, Step, StepContext
from runner_pkg.loops.train import EpochBasedTrainLoop, IterBasedTrainLoop, TrainLoop

__all__ = [
    'EpochBasedTrainLoop',
    'Evaluated',
    'IterBasedTrainLoop',
    'ModelStep',
    'PlainStep',
    'Step',
    'StepContext',
    'TestLoop',
    'TrainLoop',
    'ValLoop',
]
