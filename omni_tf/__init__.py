"""Segmentation and pose estimation from a few labeled images and many unlabeled ones.

Each command is a function that takes the command's flags as keyword arguments.
Importing this package does not import Keras; calling a command does.
"""

from omni_tf.api import check, distill, evaluate, export, load, predict, run, suggest, train
from omni_tf.runtime import events
from omni_tf.runtime.cancellation import CancellationToken, Cancelled
from omni_tf.runtime.messages import UserError

__all__ = [
    "CancellationToken",
    "Cancelled",
    "UserError",
    "check",
    "distill",
    "evaluate",
    "events",
    "export",
    "load",
    "predict",
    "run",
    "suggest",
    "train",
]
