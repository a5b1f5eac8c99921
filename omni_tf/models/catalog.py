"""The networks by name. Importing this module registers the layers of saved models."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import keras

from omni_tf.config.settings import BACKBONES, TRANSFORMER_MODEL
from omni_tf.models import custom  # noqa: F401 (it registers layers)
from omni_tf.models.deeplab import build_deeplabv3plus
from omni_tf.models.encoders.catalog import build_encoder
from omni_tf.models.encoders.weights import find_weights, format_download_hint, load_encoder
from omni_tf.models.heads import build_transformer_network
from omni_tf.models.unet import (
    OMITTED_STAGE,
    PYRAMID,
    build_resnet_pyramid,
    build_resnet_unet,
    build_unet,
)
from omni_tf.runtime.messages import UserError

# Builders that take (class count, width).
FROM_SCRATCH: dict[str, Callable[[int, int], keras.Model]] = {"unet": build_unet}
# Builders that take (class count, encoder), and a head name if the recipe specifies one.
ON_BACKBONE: dict[str, Callable[..., keras.Model]] = {
    "unet": build_resnet_unet,
    "deeplabv3plus": build_deeplabv3plus,
    TRANSFORMER_MODEL: build_transformer_network,
    PYRAMID: build_resnet_pyramid,
}


def build_network(
    model: str, backbone: str | None, width: int, classes: int, head: str | None = None
) -> keras.Model:
    """Return a network with random weights.

    `width` applies only without a `backbone`, and `head` only to a vision transformer.
    """
    if backbone is None:
        return FROM_SCRATCH[model](classes, width)
    if head:
        return ON_BACKBONE[model](classes, build_encoder(backbone), head)
    return ON_BACKBONE[model](classes, build_encoder(backbone))


def load_pretrained(network: keras.Model, backbone: str, directory: Path | None) -> None:
    """Load the encoder's weights from `directory`, or from Hugging Face if it is None."""
    repo = BACKBONES[backbone].repo
    file = find_weights(BACKBONES[backbone], directory)
    try:
        skipped_prefixes = (OMITTED_STAGE,) if network.name == PYRAMID else ()
        load_encoder(network, file, build_encoder(backbone).to_tensor_name, skipped_prefixes)
    except UserError as error:
        hint = format_download_hint(repo) if directory else f"Delete it to fetch {repo} again."
        raise UserError(f"{error} {hint}") from error


def load_network(file: Path) -> keras.Model:
    try:
        return keras.saving.load_model(file, compile=False, safe_mode=True)
    except (ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} is damaged. Restore it, or delete {file.parent}.") from error
