"""A training command on several hosts. The chief runs it, and the others join each `fit_model`."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from omni_tf.config import TrainingOptions
from omni_tf.config.resolution.pipeline import get_hooks
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.pipeline.model_training import fit_model, load_initial_network
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.pipeline.pseudo_labels import load_pseudo_labeled
from omni_tf.runtime.distributed import get_cluster, open_host_channel, receive_model_paths
from omni_tf.runtime.files import remove_path
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.layout import REPLACEMENT_DIRECTORY
from omni_tf.storage.request_resolution import open_stored_request
from omni_tf.training.input_pipeline import TrainingData


def run_on_hosts(command: Callable[[Any], Any], options: TrainingOptions) -> Any:
    """Return the result of `command` on the chief, and None on the other hosts."""
    token = multihost_utils.broadcast_one_to_all(np.int32(secrets.randbelow(2**31)))
    directory = RunDirectory(options.run).path / f".jobs-{token}"
    result = None
    if get_cluster().is_chief:
        with open_host_channel(directory):
            result = command(options)
    else:
        for path in receive_model_paths(directory):
            _join_training(path, options)
    multihost_utils.sync_global_devices("done")
    if get_cluster().is_chief:
        remove_path(directory)
    return result


def _join_training(path: Path, options: TrainingOptions) -> None:
    """Train the model at `path` with the chief, on the samples that the run directory records."""
    run = RunDirectory(path.parent)
    model = ModelDirectory(path.name.removeprefix(f"{REPLACEMENT_DIRECTORY}-"), path)
    request = open_stored_request(run)
    split = request.build_trainable_split(Resolution.from_settings(model.spec.settings))
    pseudo_labeled = []
    if distillation := model.spec.distillation:
        full_split = split
        if split.is_fold:  # the chief selected the pool before it held out the fold's images
            labeled = [*split.labeled, *split.test]
            full_split = replace(split, labeled=labeled, held_out=split.held_out[:-1])
        data = PreparedData.load(request, full_split, distillation.pool)
        data = data.with_partial_masks(getattr(options, "partial_masks", None))
        if split.is_fold:
            data = replace(data, split=split, pool=data.pool.exclude_fold(split))
        pseudo_labeled = load_pseudo_labeled(data, model)
    classes = split.dataset.classes
    training_data = TrainingData(classes, split.labeled, pseudo_labeled, split.val)
    fit_model(model, load_initial_network(model, classes), training_data, get_hooks(options))
