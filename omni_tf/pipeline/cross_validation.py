"""Cross-validation, for runs with too few held-out images.

The run's models train on all labels. Each fold is a nested run, which trains the same stages with
another seed and without that fold's images. A model's score is that of its fold models, each on
the images that it has not trained on.
"""

from collections.abc import Callable, Sequence

import numpy as np

from omni_tf.config.settings import OUT_OF_FOLD
from omni_tf.datasets.samples import are_labels_sparse
from omni_tf.datasets.split import Split
from omni_tf.runtime.events import FoldStarted, ModelFinished, emit_event
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.folds import find_fold_models, record_fold_models
from omni_tf.tasks.segmentation.objects import select_min_area
from omni_tf.tasks.task import MIN_COMPARISON_IMAGES

DEFAULT_FOLDS = 4
FOLD_SEED_STRIDE = 1000  # keeps the seeds of folds apart from those of --seeds


def needs_folds(split: Split) -> bool:
    """Return whether the data is valid, but both val and test are too small for a verdict."""
    return not split.problems and max(len(split.val), len(split.test)) < MIN_COMPARISON_IMAGES


def can_compare_folds(split: Split) -> bool:
    return len(split.folds) > 1 and sum(map(len, split.folds)) >= MIN_COMPARISON_IMAGES


def describe_folds(split: Split) -> str:
    return (
        f"This run cross-validates in {len(split.folds)} folds, since a verdict takes "
        f"{MIN_COMPARISON_IMAGES} or more held-out images. Its models train on all "
        f"{len(split.labeled)} labeled images, and are scored by models that each leave one fold "
        "out. --folds 0 is faster, and holds out val instead."
    )


def cross_validate(
    run: RunDirectory,
    split: Split,
    models: Sequence[ModelDirectory],
    train_fold: Callable[[int, int], Sequence[ModelDirectory]],
) -> None:
    """Score `models` by the fold models that `train_fold(index, seed)` returns in their order."""
    for index, names in enumerate(split.folds):
        emit_event(FoldStarted(index, len(split.folds), len(names)))
        seed = models[0].spec.settings.seed + FOLD_SEED_STRIDE * (index + 1)
        record_fold_models(run.get_fold(index), models, train_fold(index, seed))
    for model in models:
        counts = [fold_model.min_area_counts for fold_model in find_fold_models(model, run)]
        model.write_score(*select_min_area(np.concatenate(counts)))
        metric = model.spec.settings.metric.for_labels(are_labels_sparse(split.labeled))
        score, title = model.val_score, metric.title
        emit_event(ModelFinished(model.name, model.file, OUT_OF_FOLD, score, title, model.min_area))
