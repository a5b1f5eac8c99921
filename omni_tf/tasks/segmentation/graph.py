"""Tiling and mask decoding inside an export, in operations that ONNX and LiteRT support."""

import tensorflow as tf

from omni_tf.config import Size
from omni_tf.config.settings import Settings
from omni_tf.datasets.tiles import OVERLAP
from omni_tf.runtime.backend import Tensor
from omni_tf.tasks.codec import Network


def compute_mask_outputs(
    network: Network,
    pixels: Tensor,
    size: Tensor,
    working_size: Tensor,
    settings: Settings,
    class_count: int,
) -> dict[str, Tensor]:
    """Return the labels and confidence of an image of `size`, at `working_size` in `pixels`."""

    def predict_probabilities(tile: Tensor) -> Tensor:
        return _compute_softmax(network(tf.reshape(tile, (1, *settings.input_size, 3))))

    int_size = tf.cast(working_size, tf.int32)
    if settings.crop:
        outputs = _predict_tiled(
            pixels, int_size, settings.input_size, predict_probabilities, class_count
        )
    else:
        outputs = predict_probabilities(pixels)[:, : int_size[0], : int_size[1]]
    outputs = tf.image.resize(outputs, tf.cast(size, tf.int32)) if settings.size else outputs
    labels = tf.cast(tf.argmax(outputs, -1, tf.int32), tf.uint8)
    return {"labels": labels, "confidence": tf.reduce_max(outputs, -1)}


def _compute_softmax(logits: Tensor) -> Tensor:
    """Return the softmax in basic operations; ONNX Runtime's Softmax is slow on short rows."""
    weights = tf.exp(logits - tf.reduce_max(logits, -1, keepdims=True))
    return weights / tf.reduce_sum(weights, -1, keepdims=True)


def _predict_tiled(
    pixels: Tensor, working_size: Tensor, input_size: Size, network: Network, class_count: int
) -> Tensor:
    """Return the outputs of `network` for an image, stitched from overlapping tiles."""
    tops, rows = _compute_tile_layout(working_size[0], input_size[0])
    lefts, columns = _compute_tile_layout(working_size[1], input_size[1])
    row_count, column_count = tf.size(tops), tf.size(lefts)

    def predict_tile(index: Tensor) -> Tensor:
        row = index // column_count
        corner = [tops[row], lefts[index - row * column_count], 0]
        return network(tf.slice(pixels, corner, (*input_size, 3)))[0]

    height, width = input_size
    indices, spec = tf.range(row_count * column_count), tf.TensorSpec((height, width, class_count))
    outputs = tf.map_fn(predict_tile, indices, fn_output_signature=spec, parallel_iterations=1)
    outputs = tf.transpose(tf.reshape(outputs, (row_count, column_count, height, -1)), (0, 2, 1, 3))
    outputs = tf.reshape(outputs, (1, row_count * height, column_count * width, class_count))
    return tf.gather(tf.gather(outputs, rows, axis=1), columns, axis=2)


def _compute_tile_layout(length: Tensor, tile_size: int) -> tuple[Tensor, Tensor]:
    """Return the tile starts of `compute_tiles`, and each pixel's index in the joined tiles."""
    excess = tf.cast(tf.maximum(length - tile_size, 0), tf.float64)
    steps = tf.math.ceil(tf.cast(excess / (tile_size * (1 - OVERLAP)), tf.float32))
    spacing = excess / tf.cast(tf.maximum(steps, 1), tf.float64)
    starts = tf.cast(tf.range(tf.cast(steps, tf.int32) + 1), tf.float64) * spacing
    starts = tf.cast(tf.round(starts), tf.int32)
    borders = (starts + tile_size + tf.concat([starts[1:], [2 * length]], 0)) // 2
    tile_indices = tf.reduce_sum(tf.cast(tf.range(length)[:, None] >= borders, tf.int32), 1)
    return starts, tile_indices * tile_size + tf.range(length) - tf.gather(starts, tile_indices)
