"""Layers with the weights and results of built-in ones, but a faster training step on a GPU.

Each replaces only a layer whose config has the values in its `REQUIRES`.
"""

from typing import Any, ClassVar

from keras import layers, ops

from omni_tf.models.blocks import build_linear_matrix, resample_grids
from omni_tf.runtime.backend import Tensor
from omni_tf.runtime.distributed import compute_global_mean

Requirements = dict[str, Any]


class OnePassBatchNorm(layers.BatchNormalization):
    """Computes mean and variance in one pass, and normalizes with one multiply-add."""

    REQUIRES: ClassVar[Requirements] = {
        "axis": -1,
        "center": True,
        "scale": True,
        "synchronized": False,
    }

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = ops.cast(inputs, "float32")
        mean, variance = self.moving_mean, self.moving_variance
        if training and self.trainable:
            axes = list(range(len(x.shape) - 1))
            mean = compute_global_mean(ops.mean(x, axes))
            mean_square = compute_global_mean(ops.mean(x * x, axes))
            variance = ops.relu(mean_square - mean * mean)  # rounding can go below 0
            self.update_moving_statistics(mean, variance)
        scale = self.gamma * ops.rsqrt(variance + self.epsilon)
        return ops.cast(x * scale + (self.beta - mean * scale), self.compute_dtype)

    def update_moving_statistics(self, mean: Tensor, variance: Tensor) -> None:
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(self.momentum * moving + (1 - self.momentum) * value)


class PhaseConvTranspose(layers.Conv2DTranspose):
    """A 3x3 stride-2 transposed convolution as a 2x2 convolution onto its four output phases.

    Along one axis, out[2i] = w[2] x[i-1] + w[0] x[i] and out[2i+1] = w[1] x[i]. The gradient of
    this form avoids the transposed convolution's slow GPU kernels.
    """

    REQUIRES: ClassVar[Requirements] = {
        "kernel_size": (3, 3),
        "strides": (2, 2),
        "padding": "same",
        "output_padding": None,
        "activation": "linear",
        "use_bias": True,
    }

    def call(self, inputs: Tensor) -> Tensor:
        batch_size, height, width, channels = ops.shape(inputs)
        kernel = ops.pad(self.kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
        kernel = ops.reshape(kernel, (2, 2, 2, 2, self.filters, channels))  # (tap, phase) twice
        kernel = ops.reshape(ops.transpose(kernel, (0, 2, 5, 1, 3, 4)), (2, 2, channels, -1))
        padded = ops.pad(inputs, [(0, 0), (1, 0), (1, 0), (0, 0)])
        phases = ops.conv(padded, ops.flip(kernel, (0, 1)))
        phases = ops.reshape(phases, (batch_size, height, width, 2, 2 * self.filters))
        shape = (batch_size, 2 * height, 2 * width, self.filters)
        return ops.reshape(ops.swapaxes(phases, 2, 3), shape) + self.bias


class ReshapeMaxPool(layers.MaxPooling2D):
    """2x2 pooling as a reduction, which XLA fuses. Ties share the gradient."""

    REQUIRES: ClassVar[Requirements] = {"pool_size": (2, 2), "strides": (2, 2), "padding": "valid"}

    def call(self, inputs: Tensor) -> Tensor:
        batch_size, height, width, channels = ops.shape(inputs)
        windows = ops.reshape(inputs, (batch_size, height // 2, 2, width // 2, 2, channels))
        return ops.max(windows, axis=(2, 4))


class MatrixUpSampling(layers.UpSampling2D):
    """Bilinear upsampling as matrix products, whose gradient compiles with XLA."""

    REQUIRES: ClassVar[Requirements] = {"interpolation": "bilinear"}

    def call(self, inputs: Tensor) -> Tensor:
        _, height, width, _ = ops.shape(inputs)
        rows = build_linear_matrix(height, self.size[0] * height)
        return resample_grids(inputs, rows, build_linear_matrix(width, self.size[1] * width))


GPU_LAYERS = (OnePassBatchNorm, MatrixUpSampling, PhaseConvTranspose, ReshapeMaxPool)
