"""Building blocks that the networks share, made of built-in Keras layers.

Kernels start at zero until `randomized` fills them. On JAX, Keras's random initializers compile
once for each shape, which adds seconds to building a network and to every later load.
"""

import math

import keras
import numpy as np
from keras import layers, ops

from omni_tf.runtime.backend import Tensor

BATCH_NORM_MOMENTUM = 0.9  # Keras's 0.99 updates the statistics too slowly for short runs
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

CUBIC_COEFFICIENT = -0.75  # PyTorch's; TensorFlow and JAX use -0.5

register_layer = keras.saving.register_keras_serializable("omni_tf")


def standardize(images: Tensor) -> Tensor:
    """Map RGB in 0..255 to the ImageNet standardization that the encoders expect."""
    scale = [1 / (255 * std) for std in IMAGENET_STD]
    offset = [-mean / std for mean, std in zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)]
    return layers.Rescaling(scale, offset, name="standardize")(images)


def apply_conv(
    x: Tensor, filters: int, size: int, name: str, stride: int = 1, dilation: int = 1
) -> Tensor:
    """Convolve without a bias, and pad symmetrically as PyTorch does.

    With a stride, Keras's "same" would pad only one side.
    """
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
    return layers.Conv2D(
        filters,
        size,
        stride,
        padding="same" if stride == 1 else "valid",
        dilation_rate=dilation,
        use_bias=False,
        kernel_initializer="zeros",
        name=name,
    )(x)


def apply_batch_norm(x: Tensor, name: str) -> Tensor:
    return layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, epsilon=1e-5, name=name)(x)


def conv_norm_relu(
    x: Tensor, filters: int, size: int, name: str, stride: int = 1, dilation: int = 1
) -> Tensor:
    x = apply_conv(x, filters, size, f"{name}_conv", stride, dilation)
    return layers.ReLU(name=f"{name}_relu")(apply_batch_norm(x, f"{name}_norm"))


def upsample_bilinear(x: Tensor, factor: int, name: str) -> Tensor:
    return layers.UpSampling2D(factor, interpolation="bilinear", name=name)(x)


def upsample_transposed(x: Tensor, filters: int, name: str, size: int = 2) -> Tensor:
    """Upsample by 2 with a transposed convolution of kernel size `size`."""
    padding = "valid" if size == 2 else "same"
    layer = layers.Conv2DTranspose(filters, size, 2, padding, kernel_initializer="zeros", name=name)
    return layer(x)


def project_logits(x: Tensor, class_count: int, name: str) -> Tensor:
    return layers.Conv2D(class_count, 1, kernel_initializer="zeros", name=name)(x)


def classify(features: Tensor, classes: int, stride: int = 4) -> Tensor:
    """Map `features` at `stride` to class probabilities at the input resolution."""
    logits = project_logits(features, classes, "head")
    return layers.Softmax(name="probabilities")(upsample_bilinear(logits, stride, "logits"))


def randomized(network: keras.Model) -> keras.Model:
    """Return `network` with He-uniform kernels, seeded by `keras.utils.set_random_seed`."""
    rng = np.random.default_rng(np.random.randint(2**31))
    for weight in network.weights:
        if weight.name == "kernel":
            limit = (6 / math.prod(weight.shape[:-1])) ** 0.5
            weight.assign(limit * (2 * rng.random(tuple(weight.shape), np.float32) - 1))
    return network


def get_output_weights(network: keras.Model) -> list[keras.Variable]:
    """Return the kernel and bias, or gamma and beta, of the layer that outputs the logits."""
    return next(layer for layer in reversed(network.layers) if layer.weights).weights[:2]


def build_linear_matrix(source_size: int | Tensor, target_size: int | Tensor) -> Tensor:
    """Return the (target_size, source_size) matrix of linear interpolation along one axis."""
    positions = _compute_source_positions(source_size, target_size)
    positions = ops.clip(positions, 0.0, ops.cast(source_size, "float32") - 1)
    return ops.relu(1 - ops.abs(positions - _build_float_range(source_size)))


def build_cubic_matrix(source_size: int, target_size: int | Tensor) -> Tensor:
    """Return the matrix of PyTorch's bicubic interpolation: no antialiasing, replicated edges."""
    taps = ops.arange(-2, source_size + 2, dtype="int32")
    positions = _compute_source_positions(source_size, target_size)
    distance = ops.abs(positions - ops.cast(taps, "float32"))
    near = ((CUBIC_COEFFICIENT + 2) * distance - (CUBIC_COEFFICIENT + 3)) * distance * distance + 1
    far = CUBIC_COEFFICIENT * (distance - 1) * ops.square(distance - 2)
    weights = ops.where(distance <= 1, near, ops.where(distance < 2, far, 0.0))
    tap_sources = ops.one_hot(ops.clip(taps, 0, source_size - 1), source_size, dtype="float32")
    return ops.matmul(weights, tap_sources)


def resample_grids(grids: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resize `grids` of shape (N, H, W, C) by the interpolation matrices `rows` and `columns`."""
    grids = ops.einsum("xw,nhwc->nhxc", ops.cast(columns, grids.dtype), grids)
    return ops.einsum("yh,nhxc->nyxc", ops.cast(rows, grids.dtype), grids)


def _compute_source_positions(source_size: int | Tensor, target_size: int | Tensor) -> Tensor:
    step = ops.cast(source_size, "float32") / ops.cast(target_size, "float32")
    return (_build_float_range(target_size)[:, None] + 0.5) * step - 0.5


def _build_float_range(length: int | Tensor) -> Tensor:
    return ops.cast(ops.arange(length, dtype="int32"), "float32")
