"""A `Trainer` that takes no steps, for tests of the pipeline around it.

It keeps the real training loop, and so its events, callbacks, checkpoints and cancellation. Its
weights are a nearest-color classifier, perturbed by a digest of everything that it was given.
"""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import keras
import numpy as np
from keras import layers

from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.report import figures
from omni_tf.runtime import events
from omni_tf.runtime.distributed import Cluster
from omni_tf.runtime.files import derive_seed, write_atomically
from omni_tf.training.callbacks import CustomCallbacks
from omni_tf.training.networks import get_trainable_model
from omni_tf.training.trainer import Trainer, compute_class_fractions

MIN_LEARNING_RATE = 1e-5  # below this, a network keeps its initial weights, and so scores poorly
# Of the tiny network and of the detail head: the layers that pass colors on, and the other paths.
COLOR_LAYERS = ("conv", "detail_half_conv", "refine_half_conv")
DISABLED_LAYERS = ("half", "token_logits", "refined_logits")


class FakeTrainer(Trainer):
    """Exposes its arguments as attributes, and the network's weights as `initial_weights`."""

    def __init__(
        self,
        network,
        data,
        settings,
        student=None,
        *,
        name,
        seed,
        loss,
        callbacks,
        features,
        min_score,
        **_,
    ):
        self.network, self.data, self.settings, self.student = network, data, settings, student
        self.name, self.seed, self.loss, self.features = name, seed, loss, features
        self.min_score = min_score
        self.initial_weights = network.get_weights()
        self.observer, self.step, self.history = events.get_observer(), 0, []
        self._best_weights, self._cluster, self._device_count = [], Cluster(), 1
        self._callbacks = CustomCallbacks(callbacks, network, settings)
        self.objective = SimpleNamespace(evaluation_model=SimpleNamespace(get_weights=list))
        network.stop_training = False

    def compute_real_update(self):
        """Return the weights that the real trainer exports after two steps, as bytes.

        Two steps suffice for the schedule to have an effect. Use this with the `untraced` fixture.
        """
        self.network.set_weights(self.initial_weights)
        arguments = self.network, replace(self.data, val=()), self.settings, self.student
        trainer = Trainer(*arguments, seed=self.seed, loss=self.loss, features=self.features)
        trainer.train(2)
        return b"".join(weight.tobytes() for weight in trainer.export_network().get_weights())

    def export_network(self, use_best=True):
        data, settings = self.data, replace(self.settings, precision=None)
        digests = [(sample.digest, sample.ground_truth.digests) for sample in data.labeled]
        digests += [sample.digest for sample in data.pseudo_labeled]
        rng = np.random.default_rng(derive_seed(self.seed, settings, self.student, digests))
        self.network.set_weights(self.initial_weights)
        layer_names = {layer.name for layer in self.network.layers}
        is_supported = layer_names >= {"head", "conv", "norm"} or "join_half" in layer_names
        if is_supported and settings.learning_rate >= MIN_LEARNING_RATE:
            fit_color_classifier(self.network, data, rng)
        for weight in get_trainable_model(self.network, settings).trainable_weights:
            weight.assign(weight.numpy() + rng.normal(0, 1e-5, weight.shape))
        return self.network

    def _get_variables(self):
        return {}

    def _fit_steps(self, steps, save_checkpoint):
        loss = 1 / (1 + steps.stop)
        self.observer.listener(
            events.StepCompleted(self.name, steps.stop, self.settings.steps, loss)
        )
        row = {"step": steps.stop, "loss": loss, "step_ms": 1.0}
        if self.student:
            names = self.data.classes.names
            row |= compute_class_fractions(np.outer([10, 9], np.ones(len(names))), names)
        return row

    def _validate_row(self, row):
        results = {"val_loss": row["loss"], self.settings.metric.val_key: 1 - row["loss"]}
        return row | results if self.data.val else row


def compute_class_colors(data):
    """Return the mean color of each class in the labeled samples; NaN for an absent class."""
    pixels = np.concatenate([sample.read_pixels().reshape(-1, 3) for sample in data.labeled])
    labels = np.concatenate([sample.labels().ravel() for sample in data.labeled])
    masks = (labels == index for index in range(len(data.classes)))
    return np.float32([pixels[mask].mean(0) if mask.any() else [np.nan] * 3 for mask in masks])


def fit_color_classifier(network, data, rng):
    """Make `network` choose the nearest class color, after a random blur that errs at edges."""
    for layer in network.layers:
        if layer.name in DISABLED_LAYERS:
            layer.set_weights([np.zeros(weight.shape) for weight in layer.weights])
        elif layer.name in COLOR_LAYERS:
            *_, input_count, output_count = layer.kernel.shape
            blur = 0.9 * rng.dirichlet(np.ones(9)).reshape(3, 3) * (layer.name == "conv")
            blur[1, 1] += 1 - blur.sum()
            # The negated copy passes negative values through a ReLU.
            identity = np.eye(input_count, output_count)
            negated = np.eye(input_count, output_count, input_count)
            layer.kernel.assign(blur[..., None, None] * (identity - negated))

    head, colors = network.get_layer("head"), compute_class_colors(data)
    is_present = np.isfinite(colors[:, 0])
    images = np.tile(np.nan_to_num(colors)[:, None, None], (1, 16, 16, 1))
    centers = np.asarray(keras.Model(network.input, head.input)(images))[:, 4, 4]
    mean = centers[is_present].mean(0) if is_present.any() else 0
    offsets = (centers - mean) * is_present[:, None]
    kernel = 3 * offsets / max(np.square(offsets).sum(1).mean(), 1e-6)
    bias = -(kernel * (mean + offsets / 2)).sum(1) - 20 * ~is_present
    kernel = kernel if isinstance(head, layers.Conv2DTranspose) else kernel.T
    head.set_weights([np.broadcast_to(kernel, head.kernel.shape), bias])


@dataclass
class TrainingLog:
    """The trainers that the pipeline has created, and the step timing that it measures."""

    trainers: list[FakeTrainer] = field(default_factory=list)
    timing: StepTiming = field(default_factory=lambda: StepTiming(0, 1, 1))

    @property
    def names(self):
        return [trainer.name for trainer in self.trainers]

    def get_trainer(self, name):
        """Return the latest trainer of the model with this name."""
        return {trainer.name: trainer for trainer in self.trainers}[name]


def write_empty_figure(*args):
    with write_atomically(args[-1]) as temporary_path:
        temporary_path.touch()


def use_fake_trainer(patch, draws_figures=True):
    """Replace training and its benchmark, and predict eagerly. Return the `TrainingLog`."""
    log = TrainingLog()

    def create_trainer(*args, **kwargs):
        log.trainers.append(FakeTrainer(*args, **kwargs))
        return log.trainers[-1]

    patch.setattr("omni_tf.pipeline.model_training.Trainer", create_trainer)
    patch.setattr("omni_tf.pipeline.scheduling.measure_step_timing", lambda *_: log.timing)
    # Plotting takes longer than all the rest, even if `blank_figures` skips the rendering.
    if not draws_figures:
        for name in "draw_curves", "draw_panels", "draw_overlays", "draw_calibration":
            patch.setattr(figures, name, write_empty_figure)
    patch.setattr("omni_tf.inference.predictor.compile_layer", lambda layer: layer)
    return log
