"""The transformer layers that vision transformers and the joint head share.

Under mixed precision the tokens stay in float32 between blocks: a few of their channels grow
large, and half precision would round away the blocks' small updates.
"""

from typing import Any

import keras
from keras import layers, ops

from omni_tf.models.blocks import register_layer
from omni_tf.runtime.backend import Tensor, get_backend_name, get_device

LAYER_NORM_EPSILON = 1e-6
DEFAULT_PATCH_SIZE = 16  # of a saved TokenGrid whose config specifies none


class _Linear(layers.Dense):
    """Adds the bias with `+`: on a CPU, the gradient of `bias_add` sums in half precision."""

    def call(self, inputs: Tensor) -> Tensor:
        return ops.matmul(inputs, self.kernel) + self.bias


@register_layer
class TransformerBlock(keras.Layer):
    """Self-attention and an MLP, each with pre-normalization and a per-channel output scale."""

    def __init__(
        self, heads: int, kernel_initializer: str = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.heads, self.kernel_initializer = heads, kernel_initializer

    def build(self, input_shape: tuple[int, ...]) -> None:
        width = input_shape[-1]

        def build_dense(name: str, inputs: int = width, outputs: int = width) -> layers.Dense:
            layer = _Linear(
                outputs,
                kernel_initializer=self.kernel_initializer,
                dtype=self.dtype_policy,
                name=name,
            )
            layer.build((None, inputs))
            return layer

        def build_layer_norm(name: str) -> layers.LayerNormalization:
            layer = layers.LayerNormalization(
                epsilon=LAYER_NORM_EPSILON, dtype="float32", name=name
            )
            layer.build((None, width))
            return layer

        self.norm1, self.norm2 = build_layer_norm("norm1"), build_layer_norm("norm2")
        self.query, self.key, self.value = map(build_dense, ("query", "key", "value"))
        self.merge = build_dense("merge")
        self.expand = build_dense("expand", outputs=4 * width)
        self.reduce = build_dense("reduce", inputs=4 * width)
        self.gamma1 = self.add_weight((width,), "ones", autocast=False, name="gamma1")
        self.gamma2 = self.add_weight((width,), "ones", autocast=False, name="gamma2")

    def call(self, tokens: Tensor) -> Tensor:
        batch_size, length, width = ops.shape(tokens)
        x = ops.reshape(tokens, (-1, width))  # one large product is faster than a batch of them
        attended = self._apply_attention(self.norm1(x), batch_size, length)
        x += self.gamma1 * ops.cast(attended, "float32")
        hidden = ops.gelu(self.expand(self.norm2(x)), approximate=False)
        x += self.gamma2 * ops.cast(self.reduce(hidden), "float32")
        return ops.reshape(x, (batch_size, length, width))

    def _apply_attention(self, x: Tensor, batch_size: int | Tensor, length: int | Tensor) -> Tensor:
        width = x.shape[-1]
        head_width = width // self.heads
        dtype = _get_attention_dtype(self.compute_dtype)
        query, key, value = (
            ops.reshape(ops.cast(project(x), dtype), (batch_size, length, self.heads, head_width))
            for project in (self.query, self.key, self.value)
        )
        # Scaling before the product keeps it within float16. The softmax is taken in float32.
        attended = ops.dot_product_attention(query * head_width**-0.5, key, value, scale=1.0)
        return self.merge(ops.reshape(attended, (-1, width)))

    def compute_output_spec(self, tokens: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape, "float32")

    def get_config(self) -> dict[str, Any]:
        config = {"heads": self.heads, "kernel_initializer": self.kernel_initializer}
        return super().get_config() | config


@register_layer
class TokenGrid(keras.Layer):
    """Reshapes patch tokens to the images' patch grid, dropping any leading class tokens."""

    def __init__(self, patch_size: int = DEFAULT_PATCH_SIZE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.patch_size = patch_size

    def call(self, tokens: Tensor, images: Tensor) -> Tensor:
        batch_size, height, width, _ = ops.shape(images)
        shape = (batch_size, height // self.patch_size, width // self.patch_size, tokens.shape[-1])
        return ops.reshape(tokens[:, -shape[1] * shape[2] :], shape)

    def compute_output_spec(self, tokens: Tensor, images: Tensor) -> keras.KerasTensor:
        rows, columns = (side and side // self.patch_size for side in images.shape[1:3])
        shape = (tokens.shape[0], rows, columns, tokens.shape[-1])
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        is_default = self.patch_size == DEFAULT_PATCH_SIZE
        return super().get_config() | ({} if is_default else {"patch_size": self.patch_size})


def _get_attention_dtype(dtype: str) -> str:
    if get_backend_name() == "jax":  # which has no float16 attention for CPUs
        return "float32" if dtype == "float16" and not get_device().is_gpu else dtype
    # TensorFlow rounds the logits to this type. They reach 256, where bfloat16's spacing is 2.
    return "float32" if dtype == "bfloat16" else dtype
