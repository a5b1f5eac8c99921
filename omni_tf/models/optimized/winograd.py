"""3x3 convolution in a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

A 6x6 input tile and the kernel are each transformed to 36 values, whose products yield a 4x4 output
tile. oneDNN already reaches a CPU's peak FLOP rate, so only fewer operations can be faster.
"""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from omni_tf.runtime.backend import Tensor

# Polynomials are evaluated at 0, 1, -1, 2, -2 and infinity.
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
KERNEL_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
INPUT_OFFSETS, OUTPUT_OFFSETS = range(-1, 5), range(4)  # along one axis, from a tile's start
LARGE_IMAGE_ELEMENTS = 2**18  # per image


def is_tiling_efficient(shape: tuple[int, ...], rate: int, min_tiles: int) -> bool:
    """Return whether `shape` has at least `min_tiles` tiles, and 10 or more pixels per tile."""
    batch_size, height, width, _ = shape
    row_count, column_count = (len(_compute_tile_starts(side, rate)) for side in (height, width))
    tile_count = batch_size * row_count * column_count
    return min_tiles <= tile_count <= batch_size * height * width / 10


def convolve_winograd(images: Tensor, kernel: Tensor, rate: int = 1) -> Tensor:
    """Convolve with "same" padding and dilation `rate`. The gradient keeps only the two inputs."""

    @tf.custom_gradient
    def convolve_with_gradient(images: Tensor, kernel: Tensor) -> Tensor:
        def compute_gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
            with tf.control_dependencies([upstream]):  # or the forward pass would keep its tiles
                kernel_gradient = _compute_kernel_gradient(images, upstream, rate)
                kernel_gradient = tf.reshape(kernel_gradient, kernel.shape)
            return _convolve_tiled(upstream, kernel, rate, is_backward=True), kernel_gradient

        return _convolve_tiled(images, kernel, rate), compute_gradients

    return convolve_with_gradient(images, tf.convert_to_tensor(kernel))


def _convolve_tiled(images: Tensor, kernel: Tensor, rate: int, is_backward: bool = False) -> Tensor:
    """Return the convolution. `is_backward` flips `kernel` and swaps its channel axes."""
    kernel_transform = KERNEL_TRANSFORM[:, ::-1] if is_backward else KERNEL_TRANSFORM
    kernel = _transform_tiles(kernel_transform, kernel)

    def convolve_sub_batch(sub_batch: Tensor) -> Tensor:
        input_tiles = _extract_tiles(sub_batch, rate, INPUT_OFFSETS)
        input_tiles = _transform_tiles(INPUT_TRANSFORM, input_tiles)
        products = tf.matmul(input_tiles, kernel, transpose_b=is_backward)
        return _merge_tiles(_transform_tiles(OUTPUT_TRANSFORM, products), sub_batch.shape, rate)

    return tf.reshape(_map_sub_batches(convolve_sub_batch, images), (*images.shape[:3], -1))


def _compute_kernel_gradient(images: Tensor, upstream: Tensor, rate: int) -> Tensor:
    def correlate_sub_batch(sub_batch: Tensor, sub_upstream: Tensor) -> Tensor:
        input_tiles = _extract_tiles(sub_batch, rate, INPUT_OFFSETS)
        input_tiles = _transform_tiles(INPUT_TRANSFORM, input_tiles)
        output_tiles = _extract_tiles(sub_upstream, rate, OUTPUT_OFFSETS)
        output_tiles = _transform_tiles(OUTPUT_TRANSFORM.T, output_tiles)
        products = tf.matmul(input_tiles, output_tiles, transpose_a=True)
        return _transform_tiles(KERNEL_TRANSFORM.T, products)

    return tf.reduce_sum(_map_sub_batches(correlate_sub_batch, images, upstream), axis=0)


def _map_sub_batches(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Return the stacked results of `function` on sub-batches of `batches`.

    Large images are processed one at a time, because their tiles need much more memory.
    """
    if batches[0].shape[0] == 1 or math.prod(batches[0].shape[1:]) < LARGE_IMAGE_ELEMENTS:
        return function(*batches)[None]
    return tf.map_fn(
        lambda images: function(*(image[None] for image in images)),
        batches,
        parallel_iterations=2,
        fn_output_signature=batches[0].dtype,
    )


def _transform_tiles(matrix: np.ndarray, values: Tensor) -> Tensor:
    """Apply `matrix` along the first two axes of `values`, which index a tile.

    The result has shape (position in the tile, remaining axes, channel).
    """
    output_size, input_size = matrix.shape
    channels, matrix = values.shape[-1], tf.constant(matrix, values.dtype)
    values = matrix @ tf.reshape(values, (input_size, -1))
    values = tf.reshape(values, (output_size, input_size, -1))
    return tf.reshape(matrix @ values, (output_size * output_size, -1, channels))


def _compute_tile_starts(length: int, rate: int) -> np.ndarray:
    """Return the first pixel of each tile. Dilation interleaves `rate` separately tiled grids."""
    indices = np.arange(length, dtype=np.int32)
    return indices[indices // rate % 4 == 0]


def _compute_pixel_indices(length: int, rate: int, offsets: range) -> np.ndarray:
    """Return the pixel index at each (offset, tile) along one axis; `length` if out of range."""
    indices = _compute_tile_starts(length, rate) + rate * np.array(offsets, np.int32)[:, None]
    return np.where((indices < 0) | (indices >= length), length, indices)


def _extract_tiles(images: Tensor, rate: int, offsets: range) -> Tensor:
    """Return (offset, offset, image, tile, tile, channel), with zeros outside the images."""
    batch_size, height, width, channels = images.shape
    pixels = tf.reshape(tf.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)]), (-1, channels))
    rows = _compute_pixel_indices(height, rate, offsets)[:, None, None, :, None]
    rows = rows + (height + 1) * np.arange(batch_size, dtype=np.int32)[:, None, None]
    columns = _compute_pixel_indices(width, rate, offsets)[:, None, None, :]
    return tf.gather(pixels, tf.add((width + 1) * rows, columns))


def _merge_tiles(tiles: Tensor, shape: tuple[int, ...], rate: int) -> Tensor:
    batch_size, height, width, _ = shape
    y_indices = _compute_pixel_indices(height, rate, OUTPUT_OFFSETS)
    x_indices = _compute_pixel_indices(width, rate, OUTPUT_OFFSETS)
    # Sorting orders the pixels, with the out-of-range indices last.
    row, tile_row = np.divmod(y_indices.argsort(None)[:height], y_indices.shape[1])
    column, tile_column = np.divmod(x_indices.argsort(None)[:width], x_indices.shape[1])
    tile_rows = np.arange(batch_size)[:, None] * y_indices.shape[1] + tile_row
    rows = 4 * row * tiles.shape[1] + tile_rows * x_indices.shape[1]
    indices = tf.add(rows[..., None], column * tiles.shape[1] + tile_column)
    return tf.gather(tf.reshape(tiles, (-1, tiles.shape[-1])), indices)
