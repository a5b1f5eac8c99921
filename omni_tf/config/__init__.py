"""The options of each command. An option that is None takes the run's or the recipe's value."""

from omni_tf.config.base import (
    DataOptions,
    Range,
    RunDirectoryOptions,
    Selection,
    Size,
    ViewOptions,
    format_flag,
    parse_size,
)
from omni_tf.config.inference_options import (
    CheckOptions,
    EvaluateOptions,
    ExportOptions,
    LoadOptions,
    PredictOptions,
    PredictorOptions,
    SuggestOptions,
)
from omni_tf.config.training_options import (
    DistillOptions,
    RunOptions,
    StudentOptions,
    TrainingOptions,
    TrainOptions,
)

__all__ = [
    "CheckOptions",
    "DataOptions",
    "DistillOptions",
    "EvaluateOptions",
    "ExportOptions",
    "LoadOptions",
    "PredictOptions",
    "PredictorOptions",
    "Range",
    "RunDirectoryOptions",
    "RunOptions",
    "Selection",
    "Size",
    "StudentOptions",
    "SuggestOptions",
    "TrainOptions",
    "TrainingOptions",
    "ViewOptions",
    "format_flag",
    "parse_size",
]
