"""The run directory, which holds all persistent state of a run."""

from omni_tf.storage.model_directory import ModelDirectory, select_best_model
from omni_tf.storage.model_spec import ModelSpec
from omni_tf.storage.run_directory import RunDirectory

__all__ = ["ModelDirectory", "ModelSpec", "RunDirectory", "select_best_model"]
