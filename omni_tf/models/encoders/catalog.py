"""The encoders by family. Importing this module registers their layers with Keras."""

from collections.abc import Callable

from omni_tf.config.settings import BACKBONES, RESNET, VISION_TRANSFORMER
from omni_tf.models.encoders.dinov2 import VisionTransformer
from omni_tf.models.encoders.protocol import Encoder
from omni_tf.models.encoders.resnet import ResNet

ENCODERS: dict[str, Callable[..., Encoder]] = {
    RESNET: ResNet,
    VISION_TRANSFORMER: VisionTransformer,
}


def build_encoder(backbone: str) -> Encoder:
    """Return the encoder for `backbone`, a key of BACKBONES."""
    return ENCODERS[BACKBONES[backbone].family](**BACKBONES[backbone].shape)
