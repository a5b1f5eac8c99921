"""A model with its preprocessing and decoding, in operations that ONNX and LiteRT support."""

import numpy as np
import tensorflow as tf

from omni_tf.config import Size
from omni_tf.config.settings import Levels, Settings
from omni_tf.datasets.decoding.images import MAX_STRETCH
from omni_tf.inference.exported_predictor import get_input_format
from omni_tf.runtime.backend import Tensor
from omni_tf.tasks.codec import Codec, Network

FILTER_TAPS = 4  # of Pillow's bilinear filter, for a reduction factor below 2


class ServingModule(tf.Module):
    """`serve` takes one image of shape (1, H, W, bands), and returns the outputs of `predict`."""

    def __init__(self, network: Network, codec: Codec, size: Size | None) -> None:
        super().__init__()
        bands, dtype = get_input_format(codec.settings.levels)
        self.signature = [tf.TensorSpec((1, *(size or (None, None)), bands), dtype, "image")]
        self.serve = tf.function(
            lambda image: codec.compute_export_outputs(
                network, *preprocess_image(image[0], codec.settings)
            ),
            self.signature,
            autograph=False,
        )
        self.weights = list(self.serve.get_concrete_function().variables)


def _render_rgb(values: Tensor, levels: Levels) -> Tensor:
    """Select and scale the bands to RGB, as `render_rgb` does in NumPy."""
    if levels.bands:
        values = tf.gather(values, [band - 1 for band in levels.bands], axis=2)
    if levels.ranges:
        low, high = np.array(levels.ranges).T
        values = (values - np.float32(low)) * np.float32(255 / (high - low))
        values = tf.round(tf.minimum(tf.where(values > 0, values, 0.0), 255.0))
    channels = tf.split(values, values.shape[2], 2)
    return tf.concat(channels * 3 if len(channels) == 1 else [*channels, 0 * channels[0]][:3], 2)


def preprocess_image(image: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """Return the network's padded input, the image's original size, and its working size."""
    pixels, size = tf.cast(image, tf.float32), tf.cast(tf.shape(image)[:2], tf.float32)
    if settings.levels and settings.levels.count:
        pixels = _render_rgb(pixels, settings.levels)
    working_size = _compute_working_size(size, settings.size) if settings.size else size
    if settings.size:
        original, nearest = pixels, settings.resize == "nearest"
        pixels = tf.cond(
            tf.reduce_all(tf.equal(size, working_size)),
            lambda: original,
            lambda: _resize_image(original, size, working_size, nearest),
        )
    padding = tf.maximum(settings.input_size - tf.cast(working_size, tf.int32), 0)
    return tf.pad(pixels, [(0, padding[0]), (0, padding[1]), (0, 0)]), size, working_size


def _build_range(length: int | Tensor) -> Tensor:
    return tf.cast(tf.range(tf.cast(length, tf.int32)), tf.float32)


def _compute_working_size(size: Tensor, max_size: Size) -> Tensor:
    """Return the result of `Resolution.compute_working_size`, as a tensor."""
    bounds = tf.constant(max_size, tf.float32)
    low, high = tf.reduce_min(bounds / size), tf.reduce_max(bounds / size)
    is_limiting = tf.equal(bounds / size, low)
    limiting_bound = tf.reduce_max(tf.where(is_limiting, bounds, 0.0))
    limiting_side = tf.reduce_max(tf.where(is_limiting, size, 0.0))
    fitted = size * limiting_bound / limiting_side
    return tf.where(high <= MAX_STRETCH * low, bounds, tf.maximum(tf.round(fitted), 1.0))


def _resize_image(pixels: Tensor, size: Tensor, working_size: Tensor, nearest: bool) -> Tensor:
    """Resize as Pillow does for training, up to rounding."""
    if not nearest:
        factors = tf.maximum(tf.floor(size / working_size), 1.0)
        original, skip_reduction = pixels, tf.reduce_max(factors) < 2
        pixels = tf.cond(
            skip_reduction, lambda: original, lambda: _average_blocks(original, size, factors)
        )
        size = size / factors
    for axis in 1, 0:
        rows = tf.transpose(pixels, (1, 0, 2))  # so that whole rows are gathered
        count, scale = tf.shape(rows)[0], size[axis] / working_size[axis]
        centers = (_build_range(working_size[axis]) + 0.5) * size[axis] / working_size[axis]
        if nearest:
            pixels = tf.gather(rows, tf.minimum(tf.cast(centers, tf.int32), count - 1))
            continue
        taps = tf.floor(centers - 0.5)[:, None] + (_build_range(FILTER_TAPS) - 1)
        weights = tf.nn.relu(1 - tf.abs(taps + 0.5 - centers[:, None]) / tf.maximum(scale, 1.0))
        indices = tf.maximum(tf.minimum(tf.cast(taps, tf.int32), count - 1), 0)
        weights *= tf.cast(tf.equal(tf.cast(indices, tf.float32), taps), tf.float32)
        weights /= tf.reduce_sum(weights, 1, keepdims=True)
        sums = tf.matmul(weights[:, None], tf.gather(tf.reshape(rows, (count, -1)), indices))
        pixels = tf.floor(tf.reshape(sums, (tf.shape(sums)[0], -1, 3)) + 0.5001)
    return pixels


def _average_blocks(pixels: Tensor, size: Tensor, factors: Tensor) -> Tensor:
    """Return block means, as Pillow's `reduce` does. The blocks at the edges may be smaller."""
    counts = tf.math.ceil(size / factors)
    blocks, sides = tf.cast(counts, tf.int32), tf.cast(factors, tf.int32)
    padding = blocks * sides - tf.shape(pixels)[:2]
    pixels = tf.pad(pixels, [(0, padding[0]), (0, padding[1]), (0, 0)])
    sums = tf.reduce_sum(tf.reshape(pixels, (blocks[0], sides[0], -1)), 1)
    sums = tf.reduce_sum(tf.reshape(sums, (blocks[0], blocks[1], sides[1], 3)), 2)
    heights, widths = (
        tf.minimum(factors[n], size[n] - factors[n] * _build_range(counts[n])) for n in (0, 1)
    )
    area = (heights[:, None] * widths)[..., None]
    # Pillow multiplies by a reciprocal that is truncated to 24 bits.
    return tf.floor((sums + tf.floor(area / 2)) * tf.floor(2.0**24 / area) / 2.0**24)
