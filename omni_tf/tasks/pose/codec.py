"""Joints as the peaks of heatmaps: targets, losses and peak decoding."""

import math
from collections.abc import Iterable

import keras
import numpy as np
from keras import layers, ops

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.augmentation import Window, flip_where
from omni_tf.datasets.samples import (
    THRESHOLD,
    WEIGHT,
    Prediction,
    PseudoLabel,
    Sample,
    X,
    Y,
    rescale_points,
)
from omni_tf.datasets.skeleton import Skeleton
from omni_tf.models.blocks import get_output_weights
from omni_tf.models.heads import JOINT_STRIDE
from omni_tf.runtime.backend import Tensor, compute_argmax
from omni_tf.runtime.distributed import compute_global_sum
from omni_tf.tasks.codec import Assembler, Codec, Network, Targets, TileResult

SIGMA_FRACTION = 6 / 256  # of the longer side: the poster's 6 pixels at 256


class JointAssembler(Assembler):
    """Each image is a single tile, and the device returns only its decoded joints."""

    DECODING = "hard"

    def build_pseudo_label(
        self, sample: Sample, results: Iterable[TileResult], soft: bool
    ) -> PseudoLabel:
        ((_, outputs, batch_index),) = results
        joints = rescale_points(outputs["labels"][batch_index], sample.working_size, sample.size)
        joints[:, WEIGHT] = joints[:, WEIGHT].clip(0, 1)
        pixel_count = math.prod(self.input_size)
        variance_sums = (float(outputs[key][batch_index]) for key in ("aleatoric", "epistemic"))
        variances = (total / pixel_count for total in variance_sums)
        return PseudoLabel(sample, joints, float(joints[:, WEIGHT].mean()), *variances)

    def build_prediction(
        self, sample: Sample, results: Iterable[TileResult], confidence: bool, min_area: int
    ) -> Prediction:
        ground_truth = sample.ground_truth.read_full_size() if sample.ground_truth else None
        joints = self.build_pseudo_label(sample, results, soft=False).values
        return Prediction(sample, joints, ground_truth)


class JointCodec(Codec):
    """The poster's method: a full-resolution heatmap per joint, with a squared-error loss."""

    assembler_class = JointAssembler
    labels_unaugmented_image = True  # so that the student learns to be equivariant to flips
    min_sigma = 2.0  # narrower peaks would fall between the decoder's cells
    classes: Skeleton

    @property
    def sigma(self) -> float:
        """Return the standard deviation of a target's Gaussian, in heatmap cells."""
        return max(SIGMA_FRACTION * max(self.settings.input_size) / self.stride, self.min_sigma)

    def warp_labels(self, labels: Tensor, window: Window) -> Tensor:
        joints = self._mirror_joints(labels, window)
        distances = window.compute_distances(joints[..., Y], joints[..., X])
        dy, dx = (offsets[:, 0] for offsets in distances)
        x = ops.where(window.is_flipped[:, None], dx, -dx)
        tolerance = joints[..., THRESHOLD] / (window.rows[:, 1:2] - window.rows[:, :1])
        return ops.stack([x, -dy, joints[..., WEIGHT], tolerance], axis=-1)

    def build_targets(
        self, labels: Tensor, window: Window | None, label_sets: None = None
    ) -> Targets:
        dy, dx, weights = self._compute_offsets(labels, window)
        dy, dx = (ops.exp(-0.5 * ops.square(d / self.sigma)) for d in (dy, dx))
        heatmaps = dy[:, :, None] * dx[:, None]
        return Targets(heatmaps, weights[:, None, None], ops.ones((labels.shape[0], 1, 1, 1)))

    def build_pseudo_targets(
        self,
        stored_labels: Tensor,
        window: Window | None,
        student: StudentSettings,
        teacher_outputs: Tensor | None,
        student_outputs: Tensor | None,
        label_sets: None = None,
    ) -> tuple[Targets, Tensor]:
        if teacher_outputs is not None:
            decoded = self._decode_outputs(teacher_outputs)
            is_confident = decoded[..., WEIGHT, None] >= student.threshold
            online_labels = ops.concatenate([decoded[..., :2], ops.ones_like(decoded[..., 2:])], -1)
            stored_labels = ops.where(is_confident, online_labels, stored_labels)
        targets = self.build_targets(stored_labels, window)
        keep_weights = stored_labels[..., WEIGHT]
        if student_outputs is not None:
            # The weight is twice the student's heatmap, interpolated at the teacher's peak.
            offsets = self._compute_offsets(stored_labels, window)[:2]
            dy, dx = (ops.relu(1 - ops.abs(offset)) for offset in offsets)
            weighted = self.apply_activation(student_outputs) * dy[:, :, None] * dx[:, None]
            peak_value = ops.sum(weighted, axis=(1, 2), keepdims=True)
            targets = targets._replace(weights=targets.weights * 2 * ops.relu(peak_value))
        return targets, ops.sum(ops.stack([ops.ones_like(keep_weights), keep_weights]), axis=1)

    def _decode_outputs(self, outputs: Tensor) -> Tensor:
        valid_mask = ops.ones(outputs.shape[:3], "bool")
        return self.decode_labels(self.apply_activation(outputs), valid_mask)

    def _mirror_joints(self, joints: Tensor, window: Window) -> Tensor:
        mirrored = ops.take(joints, self.classes.flip_indices, axis=1)
        return ops.where(window.is_flipped[:, None, None], mirrored, joints)

    def _compute_offsets(
        self, joints: Tensor, window: Window | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each joint's distances from the heatmap's rows and columns, and its weight."""
        batch_size, stride = joints.shape[0], self.stride
        window = window or Window.build_identity(batch_size, *self.settings.input_size)
        joints = self._mirror_joints(joints, window)
        dy, dx = (
            ops.mean(ops.reshape(offsets, (batch_size, -1, stride, offsets.shape[-1])), axis=2)
            / stride
            for offsets in window.compute_distances(joints[..., Y], joints[..., X])
        )
        return dy, dx, joints[..., WEIGHT]

    def compute_loss(
        self,
        outputs: Tensor,
        targets: Targets,
        pseudo_targets: Targets | None,
        student: StudentSettings | None,
        has_label_sets: bool = False,
    ) -> Tensor:
        batch_size = targets.values.shape[0]
        loss = self._compute_heatmap_loss(outputs[:batch_size], targets)
        if pseudo_targets is None:
            return loss
        return loss + self._compute_heatmap_loss(outputs[batch_size:], pseudo_targets)

    def _compute_heatmap_loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return the squared error, normalized so that all-zero heatmaps score about 1.

        The normalization keeps the gradients far above Adam's epsilon.
        """
        error = ops.sum(targets.weights * ops.square(outputs - targets.values))
        return compute_global_sum(error) / (_count_heatmaps(outputs) * math.pi * self.sigma**2)

    def compute_metric_counts(self, labels: Tensor, outputs: Tensor) -> Tensor:
        """Return the numbers of correct and of scored joints."""
        decoded = self._decode_outputs(outputs)
        distances = ops.norm(decoded[..., :2] - labels[..., :2], axis=-1)
        scored = labels[..., WEIGHT] * ops.cast(labels[..., THRESHOLD] > 0, "float32")
        correct = scored * ops.cast(distances <= labels[..., THRESHOLD], "float32")
        return ops.stack([ops.sum(correct), ops.sum(scored)])[:, None]

    def apply_activation(self, outputs: Tensor) -> Tensor:
        return outputs

    def undo_flip(self, flips: Tensor, outputs: Tensor) -> Tensor:
        mirrored = ops.take(outputs, self.classes.flip_indices, axis=-1)
        return flip_where(flips, ops.where(flips[:, None, None, None], mirrored, outputs))

    def decode_labels(self, values: Tensor, valid_mask: Tensor, soft: bool = False) -> Tensor:
        """Return x, y and the peak's height, as (N, joints, 3)."""
        batch_size, height, width, joint_count = values.shape
        masked = ops.where(valid_mask[..., None], values, -1e9)
        masked = ops.reshape(masked, (batch_size, height * width, joint_count))
        peak = compute_argmax(masked, axis=1)
        row = peak // width
        # Index the flattened heatmaps, since take_along_axis does not export to ONNX or LiteRT.
        image_offsets = np.arange(batch_size)[:, None] * height * width * joint_count
        offsets = (image_offsets + np.arange(joint_count)).astype(np.int32)
        flat, peak_indices = ops.reshape(values, (-1,)), peak * joint_count + offsets
        x = self._refine_peak(flat, peak_indices, peak - row * width, width, stride=joint_count)
        y = self._refine_peak(flat, peak_indices, row, height, stride=width * joint_count)
        x, y = (self.stride * (cell + 0.5) - 0.5 for cell in (x, y))
        return ops.stack([x, y, ops.max(masked, axis=1)], axis=-1)

    def _refine_peak(
        self, flat: Tensor, peak: Tensor, position: Tensor, length: int, stride: int
    ) -> Tensor:
        """Return the subpixel position of the peak along one axis.

        It is the vertex of a parabola through three log-values, which is exact for a Gaussian.
        They are several cells apart, because the decoder's last upsampling is only bilinear.
        """
        spacing = min(round(2 * self.sigma / 3 + 0.2), (length - 1) // 2)
        center = ops.clip(position, spacing, length - 1 - spacing)
        cells = (center + offset for offset in (-spacing, 0, spacing))
        indices = (peak + (cell - position) * stride for cell in cells)
        heights = (ops.take(flat, index, axis=0) for index in indices)
        before, central, after = (ops.log(ops.maximum(height, 1e-6)) for height in heights)
        curvature, position = 2 * central - before - after, ops.cast(position, "float32")
        shift = spacing * (after - before) / (2 * ops.maximum(curvature, 1e-6))
        vertex = ops.cast(center, "float32") + shift
        clipped_vertex = ops.minimum(ops.maximum(vertex, position - spacing), position + spacing)
        return ops.where(curvature > 1e-6, clipped_vertex, position)

    def compute_export_outputs(
        self, network: Network, pixels: Tensor, size: Tensor, working_size: Tensor
    ) -> dict[str, Tensor]:
        input_size = self.settings.input_size
        rows, columns = (
            ops.convert_to_tensor(np.arange(0, length, self.stride, dtype="f"))
            for length in input_size
        )
        valid_mask = (rows[:, None] < working_size[0]) & (columns < working_size[1])
        outputs = self.apply_activation(network(ops.reshape(pixels, (1, *input_size, 3))))
        joints = self.decode_labels(outputs, valid_mask[None])
        points = (joints[..., :2] + 0.5) * ops.flip(size / working_size, 0) - 0.5
        return {"joints": ops.concatenate([points, ops.clip(joints[..., 2:], 0, 1)], -1)}

    def adapt_network(self, network: keras.Model) -> keras.Model:
        """Return `network` without its softmax, with initial heatmaps near zero."""
        scale, _ = get_output_weights(network)
        scale.assign(np.float32(0.01) * scale.numpy())
        heatmaps = layers.Identity(name="heatmaps")(network.layers[-1].input)
        return keras.Model(network.input, heatmaps, name=network.name)


class CellCodec(JointCodec):
    """For the joint head: classifies each joint among 8x8-pixel cells, with cross-entropy.

    The squared error barely penalizes half-height peaks on both the left and the right joint.
    """

    stride, min_sigma = JOINT_STRIDE, 0.7

    @property
    def _target_sum(self) -> float:
        """Return the sum of a target whose Gaussian lies entirely within the heatmap."""
        return 2 * math.pi * self.sigma**2

    def _compute_heatmap_loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        log_p = outputs - ops.logsumexp(outputs, axis=(1, 2), keepdims=True)
        log_likelihood = compute_global_sum(ops.sum(targets.weights * targets.values * log_p))
        return -log_likelihood / (_count_heatmaps(outputs) * self._target_sum)

    def apply_activation(self, outputs: Tensor) -> Tensor:
        """Return probabilities, scaled so that a perfect peak has height 1."""
        weights = ops.exp(outputs - ops.max(outputs, axis=(1, 2), keepdims=True))
        return self._target_sum * weights / ops.sum(weights, axis=(1, 2), keepdims=True)


def _count_heatmaps(outputs: Tensor) -> Tensor:
    """Return the number of heatmaps in the batch, summed over all replicas."""
    return compute_global_sum(ops.convert_to_tensor(float(outputs.shape[0] * outputs.shape[-1])))
