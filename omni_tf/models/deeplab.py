"""DeepLabV3+ (Chen et al., 2018), in built-in layers only."""

import keras
from keras import layers

from omni_tf.models.blocks import (
    apply_batch_norm,
    apply_conv,
    classify,
    conv_norm_relu,
    randomized,
    standardize,
    upsample_bilinear,
)
from omni_tf.models.encoders.protocol import Encoder
from omni_tf.runtime.backend import Tensor

ASPP_RATES = (6, 12, 18)
DETAIL_FILTERS = 48


def build_deeplabv3plus(class_count: int, encoder: Encoder, filters: int = 256) -> keras.Model:
    """Return DeepLabV3+ on `encoder`, whose second feature map must have stride 4."""
    images = keras.Input((None, None, 3), name="images")
    _, detail, *_, deepest = encoder.extract_features(standardize(images))
    context = upsample_bilinear(_apply_aspp(deepest, filters), encoder.patch_size // 4, "context")
    detail = conv_norm_relu(detail, DETAIL_FILTERS, 1, "detail")
    x = layers.Concatenate(name="join")([context, detail])
    for suffix in "ab":
        x = conv_norm_relu(x, filters, 3, f"refine_{suffix}")
    return randomized(keras.Model(images, classify(x, class_count), name="deeplabv3plus"))


def _apply_aspp(x: Tensor, filters: int) -> Tensor:
    """Apply atrous spatial pyramid pooling."""
    branches = [conv_norm_relu(x, filters, 1, "aspp_point")]
    branches += [conv_norm_relu(x, filters, 3, f"aspp{rate}", dilation=rate) for rate in ASPP_RATES]
    local = apply_conv(layers.Concatenate(name="aspp_join")(branches), filters, 1, "aspp_mix_local")

    # No batch normalization here: a batch of one image has no variance.
    pooled = layers.GlobalAveragePooling2D(keepdims=True, name="aspp_pool")(x)
    pooled = layers.Conv2D(
        filters, 1, activation="relu", kernel_initializer="zeros", name="aspp_pool_conv"
    )(pooled)
    # A sum of two projections equals one projection of the concatenation, and it broadcasts.
    x = layers.Add(name="aspp_mix")([local, apply_conv(pooled, filters, 1, "aspp_mix_pooled")])
    return layers.ReLU(name="aspp_relu")(apply_batch_norm(x, "aspp_norm"))
