"""Layers with the weights and results of built-in ones, for TensorFlow's oneDNN on a CPU.

For a batch of one image and a kernel in a variable, TensorFlow requests a oneDNN layout that has no
optimized implementation without AVX-512. That convolution is then a thousand times slower.

Keras adds a bias with `bias_add`, whose gradient a CPU sums in half precision, which saturates at
a few hundred terms. The gradient of `+` is summed in float32.
"""

import math
from functools import cached_property, partial
from itertools import product
from typing import Any, ClassVar

import tensorflow as tf
from keras import layers, ops

from omni_tf.models.encoders.transformer import TransformerBlock
from omni_tf.models.optimized.layers import OnePassBatchNorm, Requirements
from omni_tf.models.optimized.pointwise_gradients import register_pointwise_gradients
from omni_tf.models.optimized.winograd import convolve_winograd, is_tiling_efficient
from omni_tf.runtime.backend import Tensor, has_cpu_feature
from omni_tf.runtime.distributed import count_replicas

register_pointwise_gradients()


class DuplicatedInputConv(layers.Conv2D):
    """For training: duplicates a batch of one image, to avoid the slow layout."""

    def call(self, inputs: Tensor) -> Tensor:
        return _apply_bias_and_activation(self, self.convolution_op(inputs, self.kernel))

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if inputs.shape[0] != 1:
            return super().convolution_op(inputs, kernel)
        return super().convolution_op(ops.concatenate([inputs, inputs]), kernel)[:1]


class TrainingConvTranspose(layers.Conv2DTranspose):
    """Adds the bias with `+`, so that its gradient is summed in float32."""

    REQUIRES: ClassVar[Requirements] = {"output_padding": None, "dilation_rate": (1, 1)}

    def call(self, inputs: Tensor) -> Tensor:
        outputs = ops.conv_transpose(inputs, self.kernel, self.strides, self.padding)
        return _apply_bias_and_activation(self, outputs)


def _apply_bias_and_activation(layer: layers.Layer, outputs: Tensor) -> Tensor:
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


class FrozenConv(layers.Conv2D):
    """For inference: uses a constant kernel for a batch of one image, to avoid the slow layout."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if inputs.shape[0] == 1:
            with tf.init_scope():
                kernel = self.kernel.numpy()
            kernel = tf.constant(kernel, inputs.dtype)
        return super().convolution_op(inputs, kernel)


class WinogradConv(layers.Conv2D):
    """A 3x3 convolution by Winograd's method if it is wide, or else by taps if it is dilated."""

    REQUIRES: ClassVar[Requirements] = {
        "kernel_size": (3, 3),
        "strides": (1, 1),
        "padding": "same",
        "groups": 1,
    }
    # Below these, transforming the tiles or the kernel costs more than it saves.
    MIN_CHANNELS: ClassVar[int]
    MIN_TILES: ClassVar[int]

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        rate, other_rate = self.dilation_rate
        if None not in inputs.shape and rate == other_rate:
            is_wide = min(kernel.shape[2:]) >= self.MIN_CHANNELS
            is_float32 = inputs.dtype == tf.float32  # the transforms amplify rounding errors
            if is_wide and is_float32 and is_tiling_efficient(inputs.shape, rate, self.MIN_TILES):
                return convolve_winograd(inputs, kernel, rate)
            if rate > 1:
                return convolve_by_taps(inputs, kernel, rate)
        return super().convolution_op(inputs, kernel)


class TrainingConv(WinogradConv, DuplicatedInputConv):
    # oneDNN is slowest at the kernel's gradient. AVX-512 speeds up products, but not transforms.
    MIN_CHANNELS, MIN_TILES = (128, 64) if has_cpu_feature("AVX512F") else (32, 16)


class InferenceConv(WinogradConv, FrozenConv):
    MIN_CHANNELS, MIN_TILES = 128, 64


def convolve_by_taps(images: Tensor, kernel: Tensor, rate: int) -> Tensor:
    """Return a dilated 3x3 convolution, applying each tap only to the pixels that it reaches.

    TensorFlow would pad `images` to a multiple of `rate`.
    """
    _, height, width, channels = images.shape
    taps, terms = tf.unstack(tf.reshape(kernel, (9, channels, -1))), []
    for tap, (dy, dx) in zip(taps, product((-rate, 0, rate), repeat=2), strict=True):
        if abs(dy) < height and abs(dx) < width:
            top, bottom, left, right = (max(n, 0) for n in (dy, -dy, dx, -dx))
            term = tf.tensordot(images[:, top : height - bottom, left : width - right], tap, 1)
            terms.append(tf.pad(term, [(0, 0), (bottom, top), (right, left), (0, 0)]))
    return tf.add_n(terms)


class UnclippedUpSampling(layers.UpSampling2D):
    """Keras clips the result before it casts it back, which takes longer than enlarging."""

    REQUIRES: ClassVar[Requirements] = {"interpolation": "bilinear"}

    def call(self, inputs: Tensor) -> Tensor:
        size = [
            factor * side for factor, side in zip(self.size, ops.shape(inputs)[1:3], strict=True)
        ]
        return ops.cast(tf.image.resize(inputs, size), inputs.dtype)


class FusedBatchNorm(OnePassBatchNorm):
    """One routine each way, where the plain operations take a dozen passes over the features."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        *shape, channels = inputs.shape
        has_fused_op = channels % 8 == 0 and None not in shape  # oneDNN's for others is slow
        if not (training and self.trainable and has_fused_op) or count_replicas() > 1:
            return super().call(inputs, training)
        has_bfloat16_op = inputs.dtype == tf.bfloat16 and channels % 16 == 0
        x, count = inputs if has_bfloat16_op else ops.cast(inputs, "float32"), math.prod(shape)
        x, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
            x, self.gamma, self.beta, epsilon=self.epsilon
        )
        self.update_moving_statistics(mean, unbiased_variance * (count - 1) / count)
        return ops.cast(x, self.compute_dtype)


class InferenceBlock(TransformerBlock):
    """A transformer block whose matrix product, bias and GELU oneDNN fuses into one operation.

    The weights are cast and scaled once instead of at each call.
    """

    @cached_property
    def projections(self) -> list[tuple[Tensor, Tensor]]:
        def scale_weights(dense: layers.Dense, factor: Any = 1.0) -> tuple[Tensor, Tensor]:
            kernel, bias = (tf.cast(factor * w, self.compute_dtype) for w in dense.get_weights())
            return kernel, bias

        with tf.init_scope():
            head_width = self.gamma1.shape[0] // self.heads
            return [
                scale_weights(self.query, head_width**-0.5),
                scale_weights(self.key),
                scale_weights(self.value),
                scale_weights(self.merge, self.gamma1.numpy()),
                scale_weights(self.expand),
                scale_weights(self.reduce, self.gamma2.numpy()),
            ]

    def call(self, tokens: Tensor) -> Tensor:
        if None in tokens.shape:
            return super().call(tokens)
        projections = (partial(_apply_affine, *weights) for weights in self.projections)
        *attention, merge, expand, reduce = projections
        x = tf.reshape(tokens, (-1, tokens.shape[-1]))
        normalized = self._apply_layer_norm(x, self.norm1)
        by_image = (tf.split(project(normalized), tokens.shape[0]) for project in attention)
        attended = [self._compute_attention(*args) for args in zip(*by_image, strict=True)]
        x += tf.cast(merge(tf.concat(attended, 0)), "float32")
        hidden = self._apply_gelu(expand(self._apply_layer_norm(x, self.norm2)))
        x += tf.cast(reduce(hidden), "float32")
        return tf.reshape(x, tokens.shape)

    def _apply_gelu(self, x: Tensor) -> Tensor:
        return tf.nn.gelu(x)

    def _apply_layer_norm(self, x: Tensor, norm: layers.LayerNormalization) -> Tensor:
        return tf.cast(norm(x), self.compute_dtype)

    def _compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute attention one head at a time, so that its matrix stays in the CPU cache."""
        if self.compute_dtype != "float32":
            # Centering the keys preserves the softmax, and keeps half-precision logits small.
            float32_key = tf.cast(key, "float32")
            key = tf.cast(float32_key - tf.reduce_mean(float32_key, 0), key.dtype)
        heads = zip(*(tf.split(x, self.heads, 1) for x in (query, key, value)), strict=True)
        outputs = [tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v for q, k, v in heads]
        return tf.concat(outputs, 1)


class PortableBlock(InferenceBlock):
    """For exports: normalization, GELU and attention in the patterns that other runtimes fuse."""

    @cached_property
    def projections(self) -> list[tuple[Tensor, Tensor]]:
        """Return the weights as arrays, since a converter would treat tensors as inputs."""
        with tf.init_scope():
            tensors = super().projections
            return [(kernel.numpy(), bias.numpy()) for kernel, bias in tensors]

    def _apply_gelu(self, x: Tensor) -> Tensor:
        return x * 0.5 * (tf.math.erf(x / math.sqrt(2)) + 1)

    def _apply_layer_norm(self, x: Tensor, norm: layers.LayerNormalization) -> Tensor:
        centered = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.pow(centered, 2), -1, keepdims=True)
        return centered / tf.sqrt(variance + norm.epsilon) * norm.gamma + norm.beta

    def _compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        by_head = (tf.reshape(x, (1, x.shape[0], self.heads, -1)) for x in (query, key, value))
        q, k, v = map(tf.transpose, by_head, [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
        return tf.reshape(tf.transpose(tf.nn.softmax(q @ k) @ v, (0, 2, 1, 3)), query.shape)


def _apply_affine(kernel: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return tf.nn.bias_add(x @ kernel, bias)


TRAINING_LAYERS = (
    FusedBatchNorm,
    TrainingConv,
    DuplicatedInputConv,
    TrainingConvTranspose,
    UnclippedUpSampling,
)

INFERENCE_LAYERS = (InferenceConv, FrozenConv, InferenceBlock, UnclippedUpSampling)

PORTABLE_LAYERS = (FrozenConv, PortableBlock)  # other runtimes optimize convolutions themselves
