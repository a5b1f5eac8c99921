"""Small networks of each kind, and reference implementations of the augmentations."""

from functools import cache

import keras
import numpy as np
from helpers import make_scene
from keras import layers
from PIL import Image, ImageEnhance

from omni_tf.datasets.augmentation import warp_images, warp_labels
from omni_tf.models.deeplab import build_deeplabv3plus
from omni_tf.models.encoders.dinov2 import VisionTransformer
from omni_tf.models.encoders.resnet import ResNet
from omni_tf.models.heads import build_transformer_network
from omni_tf.models.unet import build_resnet_pyramid, build_resnet_unet, build_unet

RESNET = ResNet((1, 1, 1, 1), False, width=4)
BUILDERS = {
    "unet": lambda: build_unet(3, width=2),
    "deeplabv3plus": lambda: build_deeplabv3plus(3, RESNET, filters=8),
    "resnet_unet": lambda: build_resnet_unet(3, RESNET, filters=4),
    "pyramid": lambda: build_resnet_pyramid(3, RESNET, filters=16),
    "dinov2": lambda: build_transformer_network(3, VisionTransformer(16, 2, depth=2), filters=8),
    "detail": lambda: build_transformer_network(3, VisionTransformer(16, 2, depth=1), "detail", 16),
}
IMAGES, MASKS = map(np.stack, zip(*(make_scene(seed, (48, 80)) for seed in range(2)), strict=True))
IMAGES = IMAGES.astype("f")

ENHANCERS = (
    ImageEnhance.Color,
    ImageEnhance.Contrast,
    ImageEnhance.Brightness,
    ImageEnhance.Sharpness,
)


def randomize_weights(layer, seed=0):
    """Return `layer` with no bias of 0 and no scale of 1."""
    rng = np.random.default_rng(seed)
    for weight in layer.weights:
        weight.assign_add(rng.uniform(0.0, 0.3, weight.shape) * (weight.name != "kernel"))
    return layer


def make_network(name, seed):
    """Return the network `BUILDERS[name]` with randomized weights and without dropout."""
    keras.utils.set_random_seed(seed)
    network = randomize_weights(BUILDERS[name](), seed)
    for layer in network.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
        if isinstance(layer, layers.Conv2D | layers.Conv2DTranspose):
            layer.kernel_initializer = keras.initializers.Zeros()  # loads faster on JAX
    return network


@cache
def get_cached_network(name):
    """Return a shared network, which tests must not modify, and its probabilities for IMAGES."""
    network = make_network(name, 0)
    return network, network(IMAGES).numpy()


def apply_pillow_jitter(pixels, factors):
    image = Image.fromarray(pixels)
    for enhancer, factor in zip(ENHANCERS, factors, strict=True):
        image = enhancer(image).enhance(float(factor))
    return np.asarray(image)


def warp_batch(images, masks, window):
    labels = warp_labels(np.int32(masks)[..., None], window, 255)
    return np.asarray(warp_images(np.float32(images), window)), np.asarray(labels)[..., 0]
