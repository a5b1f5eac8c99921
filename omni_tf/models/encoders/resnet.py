"""ResNet at output stride 16. Layers are named after the tensors in timm's files."""

from dataclasses import dataclass
from typing import ClassVar

from keras import layers

from omni_tf.config.settings import PRETRAINED_PREFIX
from omni_tf.models.blocks import apply_batch_norm, apply_conv
from omni_tf.runtime.backend import Tensor

TIMM_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


@dataclass(frozen=True)
class ResNet:
    """An `Encoder` whose features are its stem and four stages, at strides 2, 4, 8, 16 and 16."""

    depths: tuple[int, int, int, int]
    bottleneck: bool
    width: int = 64
    patch_size: ClassVar[int] = 16

    @property
    def feature_layers(self) -> tuple[str, ...]:
        stages = (f"layer{stage}_{depth - 1}_relu" for stage, depth in enumerate(self.depths, 1))
        return tuple(PRETRAINED_PREFIX + name for name in ("relu", *stages))

    @property
    def channels(self) -> tuple[int, ...]:
        first_stage = self.width * (4 if self.bottleneck else 1)
        return self.width, *(first_stage << stage for stage in range(len(self.depths)))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        x = apply_conv(images, self.width, 7, f"{PRETRAINED_PREFIX}conv1", stride=2)
        x = apply_batch_norm(x, f"{PRETRAINED_PREFIX}bn1")
        x = layers.ReLU(name=f"{PRETRAINED_PREFIX}relu")(x)
        stages = [x]
        # Zero padding cannot change a maximum, because the inputs are non-negative.
        x = layers.ZeroPadding2D(1, name=f"{PRETRAINED_PREFIX}pool_pad")(x)
        x = layers.MaxPooling2D(3, 2, name=f"{PRETRAINED_PREFIX}pool")(x)
        for stage, (stride, dilation) in enumerate([(1, 1), (2, 1), (2, 1), (1, 2)]):
            filters, name = self.width << stage, f"{PRETRAINED_PREFIX}layer{stage + 1}"
            # Dilation replaces the removed stride, so it starts after the formerly strided layer.
            x = self._apply_block(x, filters, f"{name}_0", stride, 1, dilation)
            for block in range(1, self.depths[stage]):
                x = self._apply_block(x, filters, f"{name}_{block}", 1, dilation, dilation)
            stages.append(x)
        return stages

    def _apply_block(
        self, x: Tensor, filters: int, name: str, stride: int, first_dilation: int, dilation: int
    ) -> Tensor:
        strided = (filters, 3, stride, first_dilation)
        if self.bottleneck:
            convs = [(filters, 1, 1, 1), strided, (4 * filters, 1, 1, 1)]
        else:
            convs = [strided, (filters, 3, 1, dilation)]
        shortcut = x
        for index, (channels, size, conv_stride, rate) in enumerate(convs, 1):
            x = apply_conv(x, channels, size, f"{name}_conv{index}", conv_stride, rate)
            x = apply_batch_norm(x, f"{name}_bn{index}")
            if index < len(convs):
                x = layers.ReLU(name=f"{name}_relu{index}")(x)
        if stride > 1 or shortcut.shape[-1] != x.shape[-1]:
            shortcut = apply_conv(shortcut, x.shape[-1], 1, f"{name}_downsample_0", stride)
            shortcut = apply_batch_norm(shortcut, f"{name}_downsample_1")
        return layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([x, shortcut]))

    @staticmethod
    def to_tensor_name(path: str) -> str:
        """Convert `layer1_0_bn1/gamma` to `layer1.0.bn1.weight`."""
        layer, weight = path.split("/")
        return f"{layer.replace('_', '.')}.{TIMM_NAMES[weight]}"
