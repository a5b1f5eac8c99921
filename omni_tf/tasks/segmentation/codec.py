"""The targets and loss of segmentation, and decoding probabilities to labels."""

from collections.abc import Callable
from functools import partial

from keras import ops

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.augmentation import Window, flip_where, warp_labels
from omni_tf.datasets.classes import VOID
from omni_tf.runtime.backend import Tensor, compute_argmax
from omni_tf.tasks.codec import Codec, Network, Targets
from omni_tf.tasks.losses import (
    MASKED_LOGIT,
    TverskyLoss,
    compute_custom_loss,
    compute_pseudo_label_loss,
    encode_one_hot,
)
from omni_tf.tasks.segmentation.predictor import MaskAssembler
from omni_tf.tasks.segmentation.store import (
    LABEL_CHANNEL,
    PARTIAL_MASK_CHANNEL,
    SOFT_CLASS_CHANNELS,
    SOFT_LEVEL_CHANNELS,
    STATUS_CHANNEL,
)

# On a head's pseudo-labels, the Tversky term preserves rare classes but reinforces false positives.
PSEUDO_TVERSKY_WEIGHT = 0.5


class MaskCodec(Codec):
    assembler_class = MaskAssembler

    @property
    def _has_head_loss(self) -> bool:
        """Whether a head trains with the built-in loss. A custom one may need adjacent pixels."""
        return self.settings.frozen and not self.settings.loss

    def subsample_pixels(self, channels: Tensor) -> Tensor:
        """Return the pixels that enter the loss.

        On all pixels, the loss would cost about as much as a head, so it takes every third row and
        column. The step is coprime with the patch size, so all positions in a patch are covered.
        """
        return channels[:, 1::3, 1::3] if self._has_head_loss else channels

    def warp_labels(self, labels: Tensor, window: Window | None) -> Tensor:
        masks = warp_labels(ops.cast(labels, "int32")[..., None], window, VOID)[..., 0]
        return ops.cast(masks, labels.dtype)

    def build_targets(
        self, labels: Tensor, window: Window | None, label_sets: Tensor | None = None
    ) -> Targets:
        masks = self.warp_labels(ops.cast(labels, "int32"), window)
        ones = ops.ones((labels.shape[0], 1, 1, 1))
        return Targets(decode_label_sets(masks, len(self.classes), label_sets), ones, ones)

    def build_pseudo_targets(
        self,
        stored_labels: Tensor,
        window: Window | None,
        student: StudentSettings,
        teacher_outputs: Tensor | None,
        student_outputs: Tensor | None,
        label_sets: Tensor | None = None,
    ) -> tuple[Targets, Tensor]:
        channels = warp_labels(ops.cast(stored_labels, "int32"), window, VOID)
        return compute_pseudo_targets(
            channels, len(self.classes), student, teacher_outputs, student_outputs, label_sets
        )

    def compute_loss(
        self,
        outputs: Tensor,
        targets: Targets,
        pseudo_targets: Targets | None,
        student: StudentSettings | None,
        has_label_sets: bool = False,
    ) -> Tensor:
        labeled_loss = self._build_loss(has_label_sets)
        if pseudo_targets is None or student is None:
            return labeled_loss(targets.values, outputs)
        labeled_count = targets.values.shape[0]
        if student.pseudo_loss == "same":
            weighted_targets = pseudo_targets.weights * pseudo_targets.values
            if not (self._has_head_loss or has_label_sets):
                return labeled_loss(ops.concatenate([targets.values, weighted_targets]), outputs)
            # In a joint Tversky index, correct pseudo-labels would mask errors on rare classes,
            # and outnumber sparse labels.
            unlabeled_loss = self._build_loss(has_label_sets, PSEUDO_TVERSKY_WEIGHT)
            pseudo_loss = unlabeled_loss(weighted_targets, outputs[labeled_count:])
            pseudo_loss *= weighted_targets.shape[0] / labeled_count
        else:
            is_symmetric = student.pseudo_loss == "symmetric"
            pseudo_loss = compute_pseudo_label_loss(
                outputs[labeled_count:], *pseudo_targets, is_symmetric, has_label_sets
            )
        return labeled_loss(targets.values, outputs[:labeled_count]) + pseudo_loss

    def _build_loss(
        self, has_label_sets: bool, tversky_weight: float = 1.0
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the supervised loss, as a function of targets and logits."""
        if self.custom_loss:
            return partial(compute_custom_loss, self.custom_loss)
        settings = self.settings
        loss = TverskyLoss(
            settings.alpha,
            settings.beta,
            pooled=settings.tversky == "pooled",
            cross_entropy=settings.cross_entropy,
            from_logits=True,
            weight=tversky_weight * (settings.tversky != "none"),
        )
        return partial(loss.compute_from_targets, has_label_sets=has_label_sets)

    def compute_metric_counts(self, labels: Tensor, outputs: Tensor) -> Tensor:
        """Return the intersection and the union by class."""
        targets = encode_one_hot(ops.cast(labels, "int32"), len(self.classes))
        predicted = encode_one_hot(compute_argmax(outputs, axis=-1), len(self.classes))
        predicted *= ops.sum(targets, axis=-1, keepdims=True)
        intersection = ops.sum(targets * predicted, axis=(0, 1, 2))
        total = ops.sum(targets + predicted, axis=(0, 1, 2))
        return ops.stack([intersection, total - intersection])

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return ops.softmax(outputs)

    def undo_flip(self, flips: Tensor, outputs: Tensor) -> Tensor:
        return flip_where(flips, outputs)

    def decode_labels(self, values: Tensor, valid_mask: Tensor, soft: bool = False) -> Tensor:
        """Return label and confidence channels; if `soft`, also for the next two classes."""
        if not soft:
            labels = ops.cast(compute_argmax(values, axis=-1), "float32")
            channels = [labels[..., None], ops.round(255 * ops.max(values, axis=-1, keepdims=True))]
        else:
            padded = ops.pad(values, [(0, 0)] * 3 + [(0, 1)])  # top_k needs 3 channels
            levels, classes = ops.top_k(padded, 3)
            levels, classes = ops.round(255 * levels), ops.cast(classes, "float32")
            channels = [classes[..., :1], levels[..., :1], classes[..., 1:], levels[..., 1:]]
        return ops.cast(ops.concatenate(channels, axis=-1), "uint8")

    def compute_export_outputs(
        self, network: Network, pixels: Tensor, size: Tensor, working_size: Tensor
    ) -> dict[str, Tensor]:
        from omni_tf.tasks.segmentation.graph import compute_mask_outputs  # it imports TensorFlow

        return compute_mask_outputs(
            network, pixels, size, working_size, self.settings, len(self.classes)
        )


def decode_label_sets(codes: Tensor, class_count: int, label_sets: Tensor | None) -> Tensor:
    """Return a 1 for each class that a pixel's code allows, and all 0 for void."""
    if label_sets is None:
        return encode_one_hot(codes, class_count)
    image_count, code_count, _ = label_sets.shape
    offsets = code_count * ops.arange(image_count, dtype="int32")[:, None, None]
    rows = ops.reshape(ops.cast(label_sets, "float32"), (-1, class_count))
    return ops.take(rows, codes + offsets, axis=0)


def compute_pseudo_targets(
    channels: Tensor,
    class_count: int,
    student: StudentSettings,
    online_logits: Tensor | None = None,
    student_logits: Tensor | None = None,
    label_sets: Tensor | None = None,
) -> tuple[Targets, Tensor]:
    """Return the targets, and the (predicted, kept) pixel counts per class.

    `channels` has the layout that `segmentation.store` defines. Where its partial mask allows
    several classes, a pseudo-label is the teacher's choice among them, or else the set itself.
    """
    allowed = decode_label_sets(channels[..., PARTIAL_MASK_CHANNEL], class_count, label_sets)
    allowed_count = ops.sum(allowed, axis=-1, keepdims=True)
    valid_mask = ops.cast(channels[..., STATUS_CHANNEL, None] != VOID, "float32")
    keep_mask = ops.cast(channels[..., STATUS_CHANNEL, None] == 0, "float32")
    targets = encode_one_hot(channels[..., LABEL_CHANNEL], class_count)
    if student.temperature and student.reads_store:
        probabilities = _decode_probabilities(channels, class_count)
        targets = _apply_temperature(probabilities, student.temperature)
    if label_sets is not None:
        is_allowed = (allowed > 0) | (allowed_count == 0)
        keep_mask *= ops.sum(
            _apply_temperature(targets, 0) * ops.cast(is_allowed, "float32"), -1, True
        )
        if online_logits is not None:
            online_logits = ops.where(is_allowed, online_logits, MASKED_LOGIT)
    if online_logits is not None:
        p = ops.softmax(online_logits)
        is_confident = ops.max(p, axis=-1, keepdims=True) >= student.threshold
        online_targets = _apply_temperature(p, student.temperature)
        if student.reads_store:
            targets = ops.where(is_confident, online_targets, targets)
        else:
            targets = online_targets
        keep_mask = ops.where(is_confident, valid_mask, keep_mask if student.reads_store else 0.0)
    targets *= valid_mask
    hard_targets = _apply_temperature(targets, 0) * valid_mask
    counts = ops.stack([ops.sum(t, (0, 1, 2)) for t in (hard_targets, hard_targets * keep_mask)])

    weights = keep_mask
    if student_logits is not None:
        weights *= ops.sum(ops.softmax(student_logits) * hard_targets, axis=-1, keepdims=True)
    is_annotated = (allowed_count == 1) | ((allowed_count > 1) & (keep_mask == 0))
    targets = ops.where(is_annotated, allowed, targets)
    return Targets(targets, ops.where(is_annotated, 1.0, weights), valid_mask), counts


def _decode_probabilities(channels: Tensor, class_count: int) -> Tensor:
    """Return the stored top-3 probabilities, with the remainder uniform over other classes."""
    one_hots = [encode_one_hot(channels[..., n], class_count) for n in SOFT_CLASS_CHANNELS]
    levels = [ops.cast(channels[..., n, None], "float32") / 255 for n in SOFT_LEVEL_CHANNELS]
    p = sum(one_hot * level for one_hot, level in zip(one_hots, levels, strict=True))
    other_class_count = max(class_count - len(one_hots), 1)
    remainder = ops.relu(1 - ops.sum(p, axis=-1, keepdims=True)) / other_class_count
    return p + (1 - sum(one_hots)) * remainder


def _apply_temperature(p: Tensor, temperature: float) -> Tensor:
    """Return `p ** (1 / temperature)`, normalized; the one-hot argmax if `temperature` is 0."""
    if not temperature:
        return encode_one_hot(compute_argmax(p, axis=-1), p.shape[-1])
    return ops.softmax(ops.log(ops.maximum(p, 1e-30)) / temperature)
