"""Assembling masks from tiles. Only labels and sums are copied from the device."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import product
from typing import Any

import keras
import numpy as np
from keras import ops

from omni_tf.config import Size
from omni_tf.datasets.augmentation import Window, sample_bilinear
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.samples import Prediction, PseudoLabel, Sample
from omni_tf.runtime.backend import Tensor, compile_layer, compute_argmax, translate_oom_errors
from omni_tf.tasks.codec import Assembler, TileResult
from omni_tf.tasks.segmentation.objects import postprocess_prediction

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = (32, 32), (512, 1024)  # of upsampled probabilities


class MaskAssembler(Assembler):
    DECODING = None
    _block_size: Size | None = None

    def build_pseudo_label(
        self, sample: Sample, results: Iterable[TileResult], soft: bool
    ) -> PseudoLabel:
        channels = np.empty((*sample.working_size, 6 if soft else 2), np.uint8)
        variance_sums = np.zeros(2)
        for (row_span, column_span), outputs, batch_index in results:
            core = row_span.relative_core, column_span.relative_core
            tile_labels = outputs["labels"][batch_index, *core]
            channels[row_span.core, column_span.core] = tile_labels
            variance_sums += outputs["aleatoric"][batch_index], outputs["epistemic"][batch_index]
        confidence = float(channels[..., 1].mean() / 255)
        variances = (variance_sums / channels[..., 0].size).tolist()
        return PseudoLabel(sample, channels, confidence, *variances)

    def build_prediction(
        self, sample: Sample, results: Iterable[TileResult], confidence: bool, min_area: int
    ) -> Prediction:
        """Return the argmax of the probabilities, upsampled to the original image size."""
        with translate_oom_errors(f"Failed to upsample the mask of {sample.name}."):
            prediction = self._assemble_tiles(sample, results, confidence)
        return postprocess_prediction(prediction, self.classes, min_area)

    def _assemble_tiles(
        self, sample: Sample, results: Iterable[TileResult], confidence: bool
    ) -> Prediction:
        ground_truth = sample.ground_truth.read_full_size() if sample.ground_truth else None
        channels = {"labels": np.empty(sample.size, np.uint8)}
        channels |= {"confidence": np.empty(sample.size, np.uint8)} if confidence else {}
        scales, soft_matches = np.divide(sample.size, sample.working_size).tolist(), 0.0
        block_size, upsample = self._get_block_size(sample), _compile_upsampler(confidence)
        for tile, outputs, batch_index in results:
            axes = zip(tile, scales, block_size, strict=True)
            blocks = (span.upscale_core(scale, side) for span, scale, side in axes)
            for (row_span, rows), (column_span, columns) in product(*blocks):
                height, width = channels["labels"][row_span, column_span].shape
                inputs = [outputs["maps"], np.array([batch_index]), rows, columns]
                if ground_truth is not None:
                    inputs.append(np.full(block_size, VOID, np.uint8))
                    inputs[-1][:height, :width] = ground_truth[row_span, column_span]
                block = {key: ops.convert_to_numpy(v) for key, v in upsample(*inputs).items()}
                soft_matches += float(np.sum(block.get("soft_matches", 0), dtype=np.float64))
                for key, channel in channels.items():
                    channel[row_span, column_span] = block[key][:height, :width]
        labels, levels = channels["labels"], channels.get("confidence")
        return Prediction(sample, labels, ground_truth, soft_matches, levels)

    def _get_block_size(self, sample: Sample) -> Size:
        """Return the block size. The first sample fixes it, so that nothing recompiles."""
        if self._block_size is None:
            scales = np.divide(sample.size, sample.working_size)
            tile = np.minimum(self.input_size, sample.working_size) * scales
            height, width = np.clip(tile.round(), MIN_BLOCK_SIZE, MAX_BLOCK_SIZE)
            self._block_size = int(height), int(width)
        return self._block_size


class BlockUpsampler(keras.Layer):
    """Upsamples one block of an image to its labels and its rows' true-class probability sums."""

    def __init__(self, confidence: bool) -> None:
        super().__init__(dtype="float32")
        self.confidence = confidence
        self.built = True

    def call(
        self,
        probabilities: Tensor,
        batch_index: Tensor,
        rows: Tensor,
        columns: Tensor,
        ground_truth: Tensor = None,
    ) -> dict[str, Tensor]:
        image_probabilities = ops.take(probabilities, batch_index, axis=0)
        p = sample_bilinear(image_probabilities, Window(rows[None], columns[None]))[0]
        block_outputs = {"labels": ops.cast(compute_argmax(p, axis=-1), "uint8")}
        if self.confidence:
            block_outputs["confidence"] = ops.cast(ops.round(255 * ops.max(p, axis=-1)), "uint8")
        if ground_truth is not None:
            class_count, ground_truth = p.shape[-1], ops.cast(ground_truth, "int32")
            pixel_indices = ops.arange(math.prod(ground_truth.shape), dtype="int32")
            offsets = class_count * ops.reshape(pixel_indices, ground_truth.shape)
            indices = offsets + ops.minimum(ground_truth, class_count - 1)
            true_class_p = ops.take(ops.reshape(p, (-1,)), indices, axis=0)
            true_class_p = ops.where(ground_truth < class_count, true_class_p, 0.0)
            block_outputs["soft_matches"] = ops.sum(true_class_p, axis=1)
        return block_outputs


@cache
def _compile_upsampler(confidence: bool) -> Callable[..., Any]:
    return compile_layer(BlockUpsampler(confidence), has_convolutions=False)
