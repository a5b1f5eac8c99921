"""Checkpoints: the complete state of a training, and its files."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omni_tf.runtime.files import remove_path, write_atomically
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError

RETAINED_CHECKPOINTS = 2  # so that a corrupt file has a predecessor


@dataclass(frozen=True)
class Checkpoint:
    step: int
    history: list[dict[str, float]]
    best_weights: list[np.ndarray]  # of the validation with the highest score
    variables: Mapping[str, np.ndarray]  # of the network, its moving average and the optimizer


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    best = {f"best{index}": weight for index, weight in enumerate(checkpoint.best_weights)}
    metadata = json.dumps([checkpoint.step, checkpoint.history, len(best)])
    path = directory / f"step-{checkpoint.step:09}.npz"
    with write_atomically(path, durable=True) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, facts=metadata, **checkpoint.variables, **best)
    prune_checkpoints(directory, RETAINED_CHECKPOINTS)


def prune_checkpoints(directory: Path, retained_count: int) -> None:
    for path in _list_newest_first(directory)[retained_count:]:
        remove_path(path)


def read_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the newest readable checkpoint, and delete the corrupt ones after it."""
    paths = _list_newest_first(directory)
    for index, path in enumerate(paths):
        try:
            checkpoint = _read_checkpoint(path)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError) as error:
            if path == paths[-1]:
                raise UserError(
                    f"{path} is damaged ({error}), and there is no older checkpoint. Delete "
                    f"{directory} to train this model from the start."
                ) from error
            logger.warning(f"{path} is damaged ({error}); using the previous checkpoint.")
            continue
        for corrupt_path in paths[:index]:
            remove_path(corrupt_path)
        return checkpoint
    return None


def _list_newest_first(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*.npz"), reverse=True)


def _read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    step, history, best_count = json.loads(str(arrays.pop("facts")))
    best_weights = [arrays.pop(f"best{index}") for index in range(best_count)]
    return Checkpoint(step, history, best_weights, arrays)
