"""The options that `run` takes from elsewhere: a parent run, its previous call, or its default."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from omni_tf.config import DataOptions, RunOptions, format_flag
from omni_tf.config.resolution.settings import require_custom_loss
from omni_tf.config.settings import BACKBONES
from omni_tf.config.training_options import PYTHON_ONLY_FIELDS
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.models.encoders.weights import find_weights
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_request import DataRequest

NETWORK_FIELDS = {"recipe", "model", "backbone", "width", "frozen"}
DURATION_FIELDS = {"minutes", "steps", "epochs", "student_steps"}
UNSTORED_FIELDS = {*(field.name for field in fields(DataOptions)), "overwrite", *PYTHON_ONLY_FIELDS}
# --from does not inherit these, since passing their default value could not undo that.
SWITCH_FIELDS = {"control", "tta", "rounds", "fast"}


def get_stored_options(options: RunOptions) -> dict[str, Any]:
    """Return the non-default options that a later `run` may inherit, with absolute paths."""
    values = {
        field.name: value
        for field in fields(options)
        if field.name not in UNSTORED_FIELDS
        and (value := getattr(options, field.name)) != field.default
    }
    path_keys = values.keys() & {"weights", "partial_masks"}
    return values | {key: str(Path(values[key]).resolve()) for key in path_keys}


def inherit_options(options: RunOptions, request: DataRequest, run: RunDirectory) -> RunOptions:
    """Fill in the options of the run in --from or, after a change of labels, of this run."""
    if options.from_run:
        options = _inherit_from_parent(options, RunDirectory(options.from_run))
    is_bare = not (options.overwrite or options.own_model or get_stored_options(options))
    return _inherit_from_previous(options, request, run) if is_bare else options


def _inherit_from_parent(options: RunOptions, parent: RunDirectory) -> RunOptions:
    require_custom_loss(options, parent.get_best_model().spec.settings)
    stored, provided = parent.read_options(), get_stored_options(options)
    network_keys = NETWORK_FIELDS & provided.keys()
    if options.own_model or any(provided[key] != stored.get(key) for key in network_keys):
        return options
    overridden = SWITCH_FIELDS | provided.keys()
    if DURATION_FIELDS & provided.keys():
        overridden |= DURATION_FIELDS
    if inherited := {key: value for key, value in stored.items() if key not in overridden}:
        logger.warning(f"As in {parent.path}: {', '.join(map(format_flag, inherited))}")
    return replace(options, **inherited)


def _inherit_from_previous(
    options: RunOptions, request: DataRequest, run: RunDirectory
) -> RunOptions:
    if not request.stored_record:
        return options
    teacher, stored = run.list_models()[0].spec.settings, run.read_options()
    is_default = not (stored or teacher.network or teacher.loss)
    if is_default:
        return options
    is_same_data = request.build_split(Resolution.from_settings(teacher)).is_stored
    if is_same_data and not run.has_interrupted_replacement:
        return options
    if teacher.network:
        raise UserError(f"{run.path} trains a custom model. From Python, pass it again as `model`.")
    require_custom_loss(options, teacher)
    logger.warning(f"As in the previous run: {', '.join(map(format_flag, stored))}")
    return replace(options, **stored)


def apply_default_network(options: RunOptions, is_demo: bool) -> RunOptions:
    """Choose heads on the frozen default encoder, unless an option selects a network or recipe."""
    if options.own_model or any(getattr(options, name) for name in NETWORK_FIELDS):
        return options
    if options.frozen is False:
        return replace(options, model="dinov2")
    if is_demo and not options.weights:
        try:
            find_weights(BACKBONES["small"], None)
        except UserError as error:
            logger.warning(
                f"The demo goes on with a U-Net from scratch, which is much worse. {error}"
            )
            return options
    return replace(options, frozen=True)
