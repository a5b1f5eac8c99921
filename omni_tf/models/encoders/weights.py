"""Locating pretrained weight files, and loading them from their PyTorch layout."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open

from omni_tf.config.settings import PRETRAINED_PREFIX, Backbone
from omni_tf.runtime.messages import UserError, format_truncated_list

if TYPE_CHECKING:  # finding a file needs no Keras
    import keras

WEIGHTS_FILE_NAME = "model.safetensors"

UNUSED_SUFFIXES = ("fc.weight", "fc.bias", ".num_batches_tracked", ".mask_token")
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # from PyTorch's order to Keras's, by rank


def find_weights(backbone: Backbone, directory: Path | None) -> Path:
    """Return the weight file of `backbone`, from `directory` or else from Hugging Face.

    `directory` may also be the path of the file.
    """
    if directory is None:
        return _fetch_from_hub(backbone.repo, backbone.revision)
    file = directory / WEIGHTS_FILE_NAME if directory.is_dir() else directory
    if not file.is_file():
        raise UserError(f"{file} does not exist. {format_download_hint(backbone.repo)}")
    return file


def format_download_hint(repo: str) -> str:
    return (
        f"Download {WEIGHTS_FILE_NAME} from https://huggingface.co/{repo} into a directory, "
        "and pass it as --weights DIR. Or use --model unet, which needs no weights."
    )


def _fetch_from_hub(repo: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        with _suppress_hub_logging():
            return Path(hf_hub_download(repo, WEIGHTS_FILE_NAME, revision=revision))
    except Exception as error:  # the errors of the hub's HTTP client share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"The pretrained weights {repo} are not cached, and fetching them failed "
            f"({reason}). {format_download_hint(repo)}"
        ) from error


@contextmanager
def _suppress_hub_logging() -> Iterator[None]:
    """Suppress the hub's warnings on tokens, symlinks and retries, but not its progress bar."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def load_encoder(
    network: "keras.Model",
    file: Path,
    to_tensor_name: Callable[[str], str],
    skipped_prefixes: tuple[str, ...] = (),
) -> None:
    """Load the pretrained variables of `network` from `file`, or raise UserError and load none.

    `to_tensor_name` maps a variable's path to its name in `file`. Tensors whose names start with
    one of `skipped_prefixes` are ignored.
    """
    variables = {
        to_tensor_name(variable.path.partition(PRETRAINED_PREFIX)[2]): variable
        for variable in network.weights
        if PRETRAINED_PREFIX in variable.path
    }
    tensors = {
        name: tensor
        for name, tensor in _read_tensors(file).items()
        if not name.startswith(skipped_prefixes)
    }
    # Extra tensors are an error too: a deeper ResNet has every tensor of a shallower one.
    for mismatch, names in (
        ("lacks", variables.keys() - tensors.keys()),
        ("also has", tensors.keys() - variables.keys()),
    ):
        if names:
            listed_names = format_truncated_list(sorted(names), 3)
            raise UserError(f"{file} is for another network: it {mismatch} {listed_names}.")
    for name, variable in variables.items():
        tensor = tensors[name]
        if variable.name == "kernel":
            tensors[name] = tensor = tensor.transpose(KERNEL_AXES.get(tensor.ndim))
        if tensor.shape != tuple(variable.shape):
            raise UserError(
                f"{file} is for another network: {name} has shape {tensor.shape}, "
                f"expected {tuple(variable.shape)}."
            )
        if not np.isfinite(tensor).all():
            raise UserError(f"{file} is damaged: {name} contains NaN or infinity.")
    for name, variable in variables.items():
        variable.assign(tensors[name])


def _read_tensors(file: Path) -> dict[str, np.ndarray]:
    try:
        with safe_open(file, "numpy") as reader:
            all_names = reader.keys()
            names = [name for name in all_names if not name.endswith(UNUSED_SUFFIXES)]
            tensors = {name: reader.get_tensor(name) for name in names}
    # TypeError and AttributeError signal a dtype that NumPy lacks.
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is damaged, or is not a safetensors file ({error}).") from error
    if integer_names := [name for name, tensor in tensors.items() if tensor.dtype.kind in "iub"]:
        raise UserError(f"{file} is quantized: {integer_names[0]} has an integer dtype.")
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
