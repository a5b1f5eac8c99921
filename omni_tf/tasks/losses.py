"""Segmentation losses."""

from typing import Any

import keras
from keras import ops

from omni_tf.runtime.backend import Tensor
from omni_tf.runtime.distributed import compute_global_sum

MASKED_LOGIT = -1e4
SMOOTHING = 1e-6  # makes the Tversky index 1 when both sets are empty
FORWARD_WEIGHT, REVERSE_WEIGHT, MIN_PROBABILITY = 2.0, 1.0, 1e-4  # of symmetric cross-entropy


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return one-hot labels, with all zeros for a label outside range(class_count)."""
    return ops.cast(labels[..., None] == ops.arange(class_count, dtype=labels.dtype), "float32")


def compute_partial_label_loss(logits: Tensor, allowed_classes: Tensor) -> Tensor:
    """Return the negative log-probability of each pixel's set of allowed classes."""
    allowed_logits = ops.where(allowed_classes, logits, MASKED_LOGIT)
    return ops.logsumexp(logits, axis=-1) - ops.logsumexp(allowed_logits, axis=-1)


def find_label_sets(targets: Tensor) -> Tensor:
    """Return 1 where `targets` allow several classes with a 1 each, and 0 for probabilities."""
    return ops.cast(ops.sum(targets, axis=-1, keepdims=True) > 1.5, "float32")


def sum_set_losses(logits: Tensor, targets: Tensor, is_set: Tensor) -> Tensor:
    return ops.sum(is_set[..., 0] * compute_partial_label_loss(logits, targets > 0))


def compute_pseudo_label_loss(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    valid_mask: Tensor,
    symmetric: bool,
    has_label_sets: bool = False,
) -> Tensor:
    """Return the mean cross-entropy, or its symmetric form, weighted per pixel by `weights`."""
    log_p, set_loss = ops.log_softmax(logits), 0.0
    if has_label_sets:
        is_set = find_label_sets(targets)
        set_loss, weights = sum_set_losses(logits, targets, is_set), weights * (1 - is_set)
    loss = -targets * log_p
    if symmetric:
        reverse = -ops.exp(log_p) * ops.log(ops.maximum(targets, MIN_PROBABILITY))
        loss = FORWARD_WEIGHT * loss + REVERSE_WEIGHT * reverse
    total_loss = compute_global_sum(ops.sum(weights * loss) + set_loss)
    return total_loss / ops.maximum(compute_global_sum(ops.sum(valid_mask)), 1.0)


@keras.saving.register_keras_serializable("omni_tf")
class TverskyLoss(keras.Loss):
    """1 - TP / (TP + alpha FN + beta FP) over a batch, times `weight`, plus weighted cross-entropy.

    The index is the mean over the classes in the batch or, if `pooled`, one ratio of sums over
    all classes; there FN equals FP, so only alpha + beta matters. Labels are integers of shape
    (N, H, W). A label outside the class range, such as 255, is ignored.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        pooled: bool = False,
        cross_entropy: float = 0.0,
        from_logits: bool = False,
        weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})  # sums over an image overflow float16
        self.alpha, self.beta, self.pooled, self.weight = alpha, beta, pooled, weight
        self.cross_entropy, self.from_logits = cross_entropy, from_logits

    def call(self, labels: Tensor, predictions: Tensor) -> Tensor:
        labels = ops.reshape(labels, ops.shape(predictions)[:-1])
        return self.compute_from_targets(encode_one_hot(labels, predictions.shape[-1]), predictions)

    def compute_from_targets(
        self, targets: Tensor, predictions: Tensor, has_label_sets: bool = False
    ) -> Tensor:
        """Return the loss for `targets`: class probabilities times pixel weights, 0 if ignored.

        With `has_label_sets`, a pixel may instead have a 1 for each of several allowed classes.
        Its other classes are false positives, and its cross-entropy is the partial label loss.
        """
        class_count = predictions.shape[-1]
        predictions = ops.reshape(predictions, (-1, class_count))
        flat_targets = ops.reshape(targets, (-1, class_count))
        if self.from_logits:
            log_p = ops.log_softmax(predictions)
            p = ops.exp(log_p)
        else:
            p, log_p = predictions, ops.log(ops.maximum(predictions, keras.config.epsilon()))

        excluded, set_loss, set_count = 0.0, 0.0, 0.0
        if has_label_sets:
            is_set = find_label_sets(flat_targets)
            excluded = is_set * (1 - flat_targets)
            set_loss = compute_global_sum(sum_set_losses(log_p, flat_targets, is_set))
            set_count = compute_global_sum(ops.sum(is_set))
            flat_targets *= 1 - is_set
        pixel_weights = ops.sum(flat_targets, axis=1, keepdims=True) + excluded

        axis = None if self.pooled else 0
        intersection, actual, predicted = (
            compute_global_sum(ops.sum(t, axis))
            for t in (flat_targets * p, flat_targets, pixel_weights * p)
        )
        errors = self.alpha * (actual - intersection) + self.beta * (predicted - intersection)
        index = (intersection + SMOOTHING) / (intersection + errors + SMOOTHING)
        present = ops.cast(actual > 0, "float32")
        loss = self.weight * ops.sum(present * (1 - index)) / ops.maximum(ops.sum(present), 1.0)
        if self.cross_entropy:
            log_likelihood = compute_global_sum(ops.sum(flat_targets * log_p)) - set_loss
            pixel_count = ops.maximum(ops.sum(actual) + set_count, 1.0)
            loss -= self.cross_entropy * log_likelihood / pixel_count
        return loss

    def get_config(self) -> dict[str, Any]:
        options = ("alpha", "beta", "pooled", "cross_entropy", "from_logits", "weight")
        return super().get_config() | {option: getattr(self, option) for option in options}


def compute_custom_loss(loss: Any, targets: Tensor, logits: Tensor) -> Tensor:
    """Return the user-defined `loss`. Pixels without one class are class 0 in both arguments."""
    targets *= 1 - find_label_sets(targets)
    pixel_weights = ops.sum(targets, -1, keepdims=True)
    void_targets = (1 - pixel_weights) * ops.one_hot(0, targets.shape[-1])
    predicted = pixel_weights * ops.softmax(logits) + void_targets
    if getattr(loss, "from_logits", False):
        predicted = ops.log(predicted + keras.config.epsilon())
    return ops.mean(loss(targets + void_targets, predicted))
