"""Training methods, written once over a backend's primitives. These names are public."""

from tunewright.train.loop import train as train_policy
from tunewright.train.method import Batch, Method
from tunewright.train.stage import StageRunner, TrainStage, begin_method

__all__ = ["Batch", "Method", "StageRunner", "TrainStage", "begin_method", "train_policy"]
