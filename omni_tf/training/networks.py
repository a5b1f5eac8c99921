"""The network that a `Settings` value describes, and the part of it that trains."""

import keras

from omni_tf.config.settings import Settings
from omni_tf.datasets.classes import ClassTable
from omni_tf.models.catalog import build_network
from omni_tf.models.heads import extract_head
from omni_tf.tasks.catalog import build_codec


def create_network(settings: Settings, classes: ClassTable, seed: int = 0) -> keras.Model:
    """Return the built-in network for the task of `classes`, with random weights."""
    keras.utils.set_random_seed(seed)
    network = build_network(
        settings.model, settings.backbone, settings.width or 0, len(classes), settings.head
    )
    return build_codec(classes, settings).adapt_network(network)


def get_trainable_model(network: keras.Model, settings: Settings) -> keras.Model:
    """Return the head if the encoder is frozen, and else `network`. The weights are shared."""
    return extract_head(network) if settings.frozen else network
