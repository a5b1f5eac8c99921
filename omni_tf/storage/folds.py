"""The mapping from a run's models to their fold models in cross-validation."""

from collections.abc import Sequence

from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import ModelDirectory, RunDirectory

# In a fold: the name and digest of each fold model, by the digest of the run's model.
FOLD_MODELS_FILE = "twins.json"


def record_fold_models(
    fold: RunDirectory, models: Sequence[ModelDirectory], fold_models: Sequence[ModelDirectory]
) -> None:
    mapping = _read_mapping(fold)
    for model, fold_model in zip(models, fold_models, strict=True):
        mapping[model.digest] = [fold_model.name, fold_model.digest]
    write_json(fold.path / FOLD_MODELS_FILE, mapping, durable=True)


def find_fold_models(model: ModelDirectory, run: RunDirectory) -> list[ModelDirectory]:
    """Return the finished fold model of `model` in each fold, in the order of the folds."""
    fold_models, digest, folds = [], model.digest, run.list_folds()
    for fold in folds:
        name, expected_digest = _read_mapping(fold).get(digest, ("", ""))
        candidate = ModelDirectory(name, fold.path / name)
        if candidate.finished and candidate.digest == expected_digest:
            fold_models.append(candidate)
    if not folds or len(fold_models) < len(folds):
        raise UserError(
            f"{model.name} of {run.path} is not trained in all folds. Repeat the command that "
            "trained it, without any --minutes, or choose other models."
        )
    return fold_models


def _read_mapping(fold: RunDirectory) -> dict[str, list[str]]:
    path = fold.path / FOLD_MODELS_FILE
    return read_json(path) if path.exists() else {}
