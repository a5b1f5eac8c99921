"""Validating the caller's custom model, loss and callbacks before anything trains."""

import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np

from omni_tf.config.pipeline import PipelineConfig
from omni_tf.config.resolution.network import compute_network_digest
from omni_tf.config.settings import Settings
from omni_tf.datasets.classes import ClassTable
from omni_tf.models.catalog import load_network
from omni_tf.models.custom import wrap_custom_model
from omni_tf.models.optimized.rewrites import optimize_for_inference, optimize_for_training
from omni_tf.runtime.backend import get_backend_name
from omni_tf.runtime.files import write_atomically
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.startup import capture_stderr
from omni_tf.storage import RunDirectory
from omni_tf.tasks.losses import compute_custom_loss
from omni_tf.tasks.segmentation.codec import MaskCodec

LEARNING_RATE_CALLBACKS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
TRAINING_STATE_CALLBACKS = (keras.callbacks.BackupAndRestore, keras.callbacks.SwapEMAWeights)


def prepare_custom_components(
    custom_model: keras.Model | None, config: PipelineConfig, classes: ClassTable, run: RunDirectory
) -> None:
    """Raise for a component that would fail during training, and store the model in `run`."""
    _check_callbacks(config.hooks.callbacks)
    if config.hooks.loss:
        _check_loss(config.hooks.loss, len(classes))
    if custom_model:
        network = wrap_custom_model(custom_model, len(classes))
        path = run.get_network_path(compute_network_digest(custom_model))
        with write_atomically(path) as temporary_path:
            network.save(temporary_path)
            _check_network(load_network(temporary_path), config.stages[0].settings, classes)


def _check_callbacks(callbacks: object) -> None:
    is_list = isinstance(callbacks, list | tuple)
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        name = type(callback).__name__
        if not (is_list and isinstance(callback, keras.callbacks.Callback)):
            raise UserError(f"callbacks takes a list of Keras callbacks; got {name}.")
        if isinstance(callback, LEARNING_RATE_CALLBACKS):
            raise UserError(f"{name} is not supported. Pass learning_rate and schedule instead.")
        if isinstance(callback, TRAINING_STATE_CALLBACKS):
            raise UserError(f"{name} is not supported: checkpoints and EMA weights are built in.")
        if isinstance(callback, keras.callbacks.TensorBoard):
            raise UserError("Pass tensorboard=True instead of the TensorBoard callback.")


def _check_loss(loss: object, class_count: int) -> None:
    rng = np.random.default_rng(0)
    targets = np.eye(class_count, dtype="f")[rng.integers(class_count, size=(2, 8, 8))]
    logits = rng.normal(size=targets.shape).astype("f")
    try:
        value = float(compute_custom_loss(loss, targets, logits))
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            "The custom loss failed on one-hot labels and probabilities of shape "
            f"{targets.shape}: {error}"
        ) from error
    if not np.isfinite(value):
        raise UserError(f"The custom loss gives {value} for random labels and probabilities.")


def _check_network(network: keras.Model, settings: Settings, classes: ClassTable) -> None:
    """Run the optimized forms for training and inference, and an ONNX export if it is installed."""
    codec = MaskCodec(classes, replace(settings, size=(64, 64), crop=None, levels=None))
    images = np.zeros((2, 64, 64, 3), np.uint8)
    try:
        for rewrite in optimize_for_training, optimize_for_inference:
            optimized = rewrite(network, "float32", ())
            optimized(images.astype(np.float32), training=rewrite is optimize_for_training)
        if get_backend_name() == "tensorflow" and find_spec("tf2onnx") and find_spec("onnxruntime"):
            from omni_tf.exporting.formats import Onnx

            with tempfile.TemporaryDirectory() as directory, capture_stderr():
                Onnx(network, codec, None, {}).write(Path(directory, "trial.onnx"))
                Onnx.open(Path(directory, "trial.onnx"))(images[:1])
    except Exception as error:  # the libraries' errors have no common base class
        raise UserError(f"The custom model cannot be trained or exported: {error}") from error
