"""The DINOv2 encoder (Oquab et al., 2023)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import layers, ops

from omni_tf.config.settings import PRETRAINED_PREFIX
from omni_tf.models.blocks import (
    build_cubic_matrix,
    build_linear_matrix,
    register_layer,
    resample_grids,
)
from omni_tf.models.encoders.transformer import LAYER_NORM_EPSILON, TokenGrid, TransformerBlock
from omni_tf.runtime.backend import Tensor

FEATURE_LAYER_COUNT = 4
TRANSFORMERS_NAMES = {
    "tokens/kernel": "embeddings.patch_embeddings.projection.weight",
    "tokens/bias": "embeddings.patch_embeddings.projection.bias",
    "tokens/class_token": "embeddings.cls_token",
    "tokens/positions": "embeddings.position_embeddings",
    "norm": "layernorm",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "merge": "attention.output.dense",
    "expand": "mlp.fc1",
    "reduce": "mlp.fc2",
    "gamma1": "layer_scale1.lambda1",
    "gamma2": "layer_scale2.lambda1",
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
}

PATCH_SIZE = 16  # in the network's input; PatchTokens resizes each patch to the pretrained size
PRETRAINED_PATCH_SIZE = 14
PRETRAINED_GRID_SIZE = 37

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class VisionTransformer:
    """An `Encoder` whose features are the normalized outputs of four evenly spaced blocks."""

    width: int
    heads: int
    depth: int = 12
    patch_size: ClassVar[int] = PATCH_SIZE

    @property
    def feature_layers(self) -> tuple[str, ...]:
        ends = {(n + 1) * self.depth // FEATURE_LAYER_COUNT for n in range(FEATURE_LAYER_COUNT)}
        return tuple(f"grid{block}" for block in range(self.depth) if block + 1 in ends)

    @property
    def channels(self) -> tuple[int, ...]:
        return (self.width,) * len(self.feature_layers)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        prefix = PRETRAINED_PREFIX
        norm = layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON, name=f"{prefix}norm")
        tokens = PatchTokens(self.width, "zeros", name=f"{prefix}tokens")(images)
        grids = []
        for block in range(self.depth):
            tokens = TransformerBlock(self.heads, "zeros", name=f"{prefix}block{block}")(tokens)
            if (name := f"grid{block}") in self.feature_layers:
                grids.append(TokenGrid(PATCH_SIZE, name=name)(norm(tokens), images))
        return grids

    @staticmethod
    def to_tensor_name(path: str) -> str:
        """Convert `block0/expand/kernel` to `encoder.layer.0.mlp.fc1.weight`."""
        parts = [path] if path in TRANSFORMERS_NAMES else path.split("/")
        name = ".".join(TRANSFORMERS_NAMES.get(part, part) for part in parts)
        return name.replace("block", "encoder.layer.")


@register_layer
class PatchTokens(keras.Layer):
    """Embeds images as a class token and one token per patch, with position embeddings."""

    def __init__(
        self, width: int, kernel_initializer: str = "random_uniform", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width, self.kernel_initializer = width, kernel_initializer

    def build(self, input_shape: Shape) -> None:
        def create_weight(name: str, *shape: int) -> keras.Variable:
            shape = (*shape, self.width)
            return self.add_weight(shape, self.kernel_initializer, autocast=False, name=name)

        self.kernel = create_weight("kernel", PRETRAINED_PATCH_SIZE, PRETRAINED_PATCH_SIZE, 3)
        self.bias = create_weight("bias")
        self.class_token = create_weight("class_token", 1, 1)
        self.positions = create_weight("positions", 1, 1 + PRETRAINED_GRID_SIZE**2)

    def call(self, images: Tensor) -> Tensor:
        batch_size, height, width, _ = ops.shape(images)
        rows, columns = height // PATCH_SIZE, width // PATCH_SIZE
        patches = ops.reshape(images, (batch_size, rows, PATCH_SIZE, columns, PATCH_SIZE * 3))
        patches = ops.swapaxes(patches, 2, 3)
        patches = ops.reshape(patches, (batch_size, rows * columns, PATCH_SIZE * PATCH_SIZE * 3))
        tokens = ops.cast(ops.matmul(patches, self._resample_kernel()), "float32") + self.bias
        class_tokens = ops.tile(self.class_token + self.positions[:, :1], (batch_size, 1, 1))
        tokens += self._interpolate_positions(rows, columns)
        return ops.concatenate([class_tokens, tokens], axis=1)

    def _resample_kernel(self) -> Tensor:
        """Return the kernel for 16x16 patches, as a matrix."""
        # Bilinear resizing by 14/16 never reads across patches, so it folds into the kernel.
        resize_matrix = ops.transpose(build_linear_matrix(PATCH_SIZE, PRETRAINED_PATCH_SIZE))
        kernel = ops.reshape(self.kernel, (1, PRETRAINED_PATCH_SIZE, PRETRAINED_PATCH_SIZE, -1))
        kernel = ops.reshape(resample_grids(kernel, resize_matrix, resize_matrix), (-1, self.width))
        return ops.cast(kernel, self.compute_dtype)

    def _interpolate_positions(self, rows: int | Tensor, columns: int | Tensor) -> Tensor:
        grid_size = PRETRAINED_GRID_SIZE
        grid = ops.reshape(self.positions[:, 1:], (1, grid_size, grid_size, self.width))
        matrices = (build_cubic_matrix(grid_size, side) for side in (rows, columns))
        return ops.reshape(resample_grids(grid, *matrices), (1, rows * columns, self.width))

    def compute_output_spec(self, images: Tensor) -> keras.KerasTensor:
        return keras.KerasTensor((images.shape[0], None, self.width), "float32")

    def get_config(self) -> dict[str, Any]:
        config = {"width": self.width, "kernel_initializer": self.kernel_initializer}
        return super().get_config() | config
