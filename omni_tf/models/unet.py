"""The U-shaped networks: the thesis's U-Net, a U-Net on a ResNet, and the pyramid of --fast."""

import keras
from keras import layers

from omni_tf.models.blocks import (
    BATCH_NORM_MOMENTUM,
    classify,
    conv_norm_relu,
    project_logits,
    randomized,
    standardize,
    upsample_bilinear,
    upsample_transposed,
)
from omni_tf.models.encoders.resnet import ResNet
from omni_tf.runtime.backend import Tensor

LEVEL_COUNT = 4

PYRAMID = "pyramid"
OMITTED_STAGE = "layer4."  # the pyramid omits it: it has three quarters of a ResNet-18's weights


def build_unet(classes: int, width: int = 64) -> keras.Model:
    """Return the thesis's U-Net, with `width` filters at the first level."""
    images = keras.Input((None, None, 3), name="images")
    x = layers.Rescaling(1 / 255, name="rescale")(images)
    skips = []
    for level in range(LEVEL_COUNT):
        x = _apply_block(x, width << level, f"down{level}", dropout=level == LEVEL_COUNT - 1)
        skips.append(x)
        x = layers.MaxPooling2D(name=f"pool{level}")(x)
    x = _apply_block(x, width << LEVEL_COUNT, "bridge", dropout=True)
    for level in reversed(range(LEVEL_COUNT)):
        x = layers.Conv2DTranspose(
            width << level, 3, 2, "same", kernel_initializer="he_normal", name=f"expand{level}"
        )(x)
        x = layers.Concatenate(name=f"join{level}")([x, skips[level]])
        x = _apply_block(x, width << level, f"up{level}", dropout=level == LEVEL_COUNT - 1)
    logits = _apply_conv_norm(x, classes, 1, "head")
    return keras.Model(images, layers.Softmax(name="probabilities")(logits), name="unet")


def _apply_block(x: Tensor, filters: int, name: str, dropout: bool) -> Tensor:
    for suffix in "ab":
        x = layers.ReLU(name=f"{name}{suffix}_relu")(_apply_conv_norm(x, filters, 3, name + suffix))
    return layers.Dropout(0.5, name=f"{name}_dropout")(x) if dropout else x


def _apply_conv_norm(x: Tensor, filters: int, size: int, name: str) -> Tensor:
    x = layers.Conv2D(
        filters, size, padding="same", kernel_initializer="he_normal", name=f"{name}_conv"
    )(x)
    return layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, name=f"{name}_norm")(x)


def build_resnet_unet(classes: int, encoder: ResNet, filters: int = 32) -> keras.Model:
    """Return a U-Net whose contracting path is `encoder`."""
    images = keras.Input((None, None, 3), name="images")
    *skips, x = encoder.extract_features(standardize(images))
    for level in reversed(range(len(skips))):
        if level < len(skips) - 1:  # the last two stages have the same stride
            x = upsample_bilinear(x, 2, f"expand{level}")
        x = layers.Concatenate(name=f"join{level}")([x, skips[level]])
        x = conv_norm_relu(x, filters << level, 1, f"up{level}a")
        x = conv_norm_relu(x, filters << level, 3, f"up{level}b")
    return randomized(keras.Model(images, classify(x, classes, stride=2), name="resnet_unet"))


def build_resnet_pyramid(classes: int, encoder: ResNet, filters: int = 64) -> keras.Model:
    """Return a small feature pyramid network on all but the last stage of `encoder`."""
    images = keras.Input((None, None, 3), name="images")
    half, quarter, eighth, x, _ = encoder.extract_features(standardize(images))
    coarse_logits = project_logits(x, classes, "coarse_logits")
    coarse_logits = upsample_bilinear(coarse_logits, 4, "coarse_logits_quarter")
    for name, skip, width in ("eighth", eighth, filters), ("quarter", quarter, filters // 2):
        coarse = upsample_bilinear(conv_norm_relu(x, width, 1, f"narrow_{name}"), 2, name)
        fine = conv_norm_relu(skip, width, 1, f"skip_{name}")
        x = conv_norm_relu(layers.Add(name=f"join_{name}")([coarse, fine]), width, 3, f"mix_{name}")
    refined_logits = project_logits(x, classes, "refined_logits")
    coarse_logits = layers.Add(name="quarter_logits")([coarse_logits, refined_logits])

    fine = conv_norm_relu(half, filters // 4, 1, "skip_half")
    x = layers.Add(name="join_half")([upsample_transposed(x, filters // 4, "half"), fine])
    x = conv_norm_relu(x, filters // 4, 3, "mix_half")
    coarse_logits = upsample_bilinear(coarse_logits, 4, "votes")
    logits = layers.Add(name="logits")([coarse_logits, upsample_transposed(x, classes, "head")])
    probabilities = layers.Softmax(name="probabilities")(logits)
    return randomized(keras.Model(images, probabilities, name=PYRAMID))
