"""One training step: augment, mix, predict, and compute the loss on labels and pseudo-labels.

The step is a single Keras model, so that the built-in `fit` compiles it on both backends. The
task's `Codec` defines the targets and the loss.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.augmentation import (
    SubBatch,
    augment_images,
    build_mixing_mask,
    build_weak_view,
    get_patch_size,
    get_window,
    mix_images,
    warp_tokens,
)
from omni_tf.datasets.classes import ClassTable
from omni_tf.models.optimized.rewrites import get_training_layers, optimize_for_training
from omni_tf.runtime.backend import Tensor, get_device, uses_xla
from omni_tf.runtime.distributed import count_replicas
from omni_tf.tasks.catalog import build_codec
from omni_tf.tasks.codec import Codec, Targets
from omni_tf.training.networks import get_trainable_model
from omni_tf.training.optimizers import MovingAverage, build_optimizer

Inputs = list[Tensor]  # [images], or [images, features] for a head


class Objective(keras.Model):
    """The trainable model for a `training.batches.Batch`. `network` outputs logits or heatmaps."""

    def __init__(
        self,
        network: keras.Model,
        codec: Codec,
        student: StudentSettings | None = None,
        average: MovingAverage | None = None,
    ) -> None:
        super().__init__(dtype="float32")  # or TensorFlow would read the weights in half precision
        self.network, self.average, self.codec, self.student = network, average, codec, student
        self.score = ClassCounter("score", len(codec.classes))
        self.kept = ClassCounter("kept", len(codec.classes))  # of pseudo-labels: (predicted, kept)
        self.built = True

    @property
    def evaluation_model(self) -> keras.Model:
        """Return the network that is validated and saved."""
        return self.average.ema_model if self.average else self.network

    def call(self, batch: dict[str, SubBatch], training: bool = False) -> dict[str, Any]:
        if "validation" in batch:
            return self._run_validation(batch["validation"])
        if self.average:
            self.average.update_weights(self.network)
        sub_batch, subsample = batch["labeled"], self.codec.subsample_pixels
        labels, label_sets = subsample(sub_batch["labels"]), sub_batch.get("label_sets")
        targets = self.codec.build_targets(labels, get_window(sub_batch), label_sets)
        inputs = _build_augmented_inputs(sub_batch)
        inputs, targets = self._mix_sub_batch(sub_batch, inputs, targets)
        results: dict[str, Any] = {"targets": tuple(targets)}
        if self.student and "unlabeled" in batch:
            unlabeled, pseudo, counts = self._prepare_unlabeled(batch["unlabeled"], self.student)
            inputs = [ops.concatenate(pair) for pair in zip(inputs, unlabeled, strict=True)]
            results |= {"kept": counts, "pseudo": tuple(pseudo)}
        outputs = self.network(_unwrap_inputs(inputs), training=True)
        return results | {"outputs": subsample(outputs)}

    def _prepare_unlabeled(
        self, sub_batch: SubBatch, student: StudentSettings
    ) -> tuple[Inputs, Targets, Tensor]:
        """Return the mixed inputs, their pseudo-targets without gradient, and the label counts."""
        inputs, window = _build_augmented_inputs(sub_batch), get_window(sub_batch)
        subsample = self.codec.subsample_pixels
        online_logits = student_logits = None
        if student.is_online and self.average:
            clean_inputs = _build_clean_inputs(sub_batch, self.codec.labels_unaugmented_image)
            online_logits = subsample(self.average(_unwrap_inputs(clean_inputs)))
        if student.weighting:  # training mode would update the batch statistics
            student_logits = subsample(self.network(_unwrap_inputs(inputs), training=False))
        labels, label_sets = subsample(sub_batch["labels"]), sub_batch.get("label_sets")
        targets, counts = self.codec.build_pseudo_targets(
            labels, window, student, online_logits, student_logits, label_sets
        )
        targets = Targets(*map(ops.stop_gradient, targets))
        return *self._mix_sub_batch(sub_batch, inputs, targets), counts

    def _mix_sub_batch(
        self, sub_batch: SubBatch, inputs: Inputs, targets: Targets
    ) -> tuple[Inputs, Targets]:
        if (mask := build_mixing_mask(sub_batch)) is None:
            return inputs, targets
        mixed = [mix_images(mask, inputs[0])]
        if "features" in sub_batch:
            patch_size = get_patch_size(sub_batch)
            mixed.append(mix_images(mask[:, ::patch_size, ::patch_size], inputs[1]))
        stride = self.codec.stride
        output_mask = self.codec.subsample_pixels(mask)[:, ::stride, ::stride]
        return mixed, Targets(*(mix_images(output_mask, values) for values in targets))

    def _run_validation(self, sub_batch: SubBatch) -> dict[str, Any]:
        inputs = _unwrap_inputs(_build_clean_inputs(sub_batch))
        outputs = self.evaluation_model(inputs, training=False)
        targets = self.codec.build_targets(self.codec.subsample_pixels(sub_batch["labels"]), None)
        return {
            "outputs": self.codec.subsample_pixels(outputs),
            "targets": tuple(targets),
            "score": self.codec.compute_metric_counts(sub_batch["labels"], outputs),
        }

    def compute_loss(self, x: Any, y: None, y_pred: Any, sample_weight: None = None) -> Tensor:
        targets = Targets(*y_pred["targets"])
        pseudo = Targets(*y_pred["pseudo"]) if "pseudo" in y_pred else None
        has_sets = any("label_sets" in x.get(key, ()) for key in ("labeled", "unlabeled"))
        loss = self.codec.compute_loss(y_pred["outputs"], targets, pseudo, self.student, has_sets)
        # Each replica computes the loss of the global batch, and their gradients are summed.
        return loss / count_replicas()

    def compute_metrics(self, x: Any, y: None, y_pred: Any, sample_weight: None = None) -> Any:
        for counter in self.score, self.kept:
            if counter.name in y_pred:
                counter.update_state(y_pred[counter.name])
        return self.get_metrics_result()


class ClassCounter(keras.Metric):
    """Accumulates two sums per class. They are not logged; read `counts` after the steps."""

    def __init__(self, name: str, class_count: int) -> None:
        super().__init__(name=name)
        self._sums = self.add_variable((2, class_count), "zeros", name="sums")

    def update_state(self, counts: Tensor) -> None:
        self._sums.assign_add(ops.broadcast_to(counts, self._sums.shape))

    def result(self) -> dict[str, Tensor]:
        return {}

    @property
    def counts(self) -> np.ndarray:
        return self._sums.numpy().astype(np.float64)


def _warp_features(sub_batch: SubBatch) -> Inputs:
    if "features" not in sub_batch:
        return []
    return [ops.cast(warp_tokens(sub_batch["features"], get_window(sub_batch)), "float32")]


def _build_clean_inputs(sub_batch: SubBatch, skip_warp: bool = False) -> Inputs:
    """Return the inputs without color changes or dropout, and unwarped if `skip_warp`."""
    if skip_warp:
        sub_batch = {key: value for key, value in sub_batch.items() if key != "rows"}
    return [build_weak_view(sub_batch), *_warp_features(sub_batch)]


def _build_augmented_inputs(sub_batch: SubBatch) -> Inputs:
    features = [sub_batch["channels"] * item for item in _warp_features(sub_batch)]
    if "token_mask" in sub_batch:
        features = [sub_batch["token_mask"] * item for item in features]
    return [augment_images(sub_batch), *features]


def _unwrap_inputs(inputs: Inputs) -> Inputs | Tensor:
    return inputs if len(inputs) > 1 else inputs[0]


def build_objective(
    base_model: keras.Model,
    classes: ClassTable,
    settings: Settings,
    student: StudentSettings | None,
    seed: int,
) -> Objective:
    """Return the compiled objective, which trains optimized copies of `base_model`'s layers."""
    assert settings.precision
    keras.utils.set_random_seed(seed)  # so that dropout is independent of earlier random draws
    layer_replacements = get_training_layers(get_device().is_gpu)
    build_optimized = partial(
        optimize_for_training,
        get_trainable_model(base_model, settings),
        settings.precision,
        layer_replacements,
    )
    network = build_optimized()
    average = MovingAverage(build_optimized(), settings.ema) if settings.ema else None
    objective = Objective(network, build_codec(classes, settings), student, average)
    # With "auto", Keras would enable XLA even if the GPU is hidden.
    objective.compile(build_optimizer(settings), jit_compile="auto" if uses_xla() else False)
    objective.optimizer.build(objective.trainable_variables)
    return objective
