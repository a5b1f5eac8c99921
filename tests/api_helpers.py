"""Arrays and a custom model, as a caller of the Python API passes them."""

import keras
import numpy as np
from helpers import FAST_OPTIONS, make_scene
from keras import layers, ops

IMAGES, MASKS = map(np.stack, zip(*map(make_scene, range(12)), strict=True))
CUSTOM_OPTIONS = {key: value for key, value in FAST_OPTIONS.items() if key != "width"}


def build_custom_model(classes=3, activation="softmax", depth=0, size=(None, None), extra=None):
    """Return a model with a nested model, a shared layer and a bare operation."""
    keras.utils.set_random_seed(0)
    images = keras.Input((*size, 3))
    stem = keras.Sequential(
        [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(-1, 0.5)]
    )
    x, shared = stem(images / 255), layers.Conv2D(4, 1)
    coarse = layers.UpSampling2D(2**depth)(layers.MaxPooling2D(2**depth)(x))
    x = shared(x) + 0.1 * shared(coarse)
    return keras.Model(
        images, layers.Conv2D(classes, 1, activation=activation)((extra or ops.relu)(x))
    )
