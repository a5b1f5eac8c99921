"""Predicting with a model or its fold models, scoring the predictions, and timing them."""

import statistics
import timeit
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from omni_tf.config.resolution.network import ARCHITECTURE_FIELDS
from omni_tf.config.settings import OUT_OF_FOLD, Views
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.evaluation.samples import (
    attach_nodata_mask,
    load_evaluation_samples,
    reject_training_samples,
)
from omni_tf.inference.predictor import Predictor, build_predictor
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import compute_fingerprint
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.storage.data_changes import collect_digests
from omni_tf.storage.folds import find_fold_models
from omni_tf.tasks.catalog import get_task


class Partition(NamedTuple):
    """The models that predict the samples in `sample_names`, or all samples if that is None."""

    models: Sequence[ModelDirectory]
    sample_names: set[str] | None


class ScoredModel:
    """A model or an ensemble. Out of fold, the fold models that held a sample out predict it."""

    def __init__(
        self,
        run: RunDirectory,
        models: Sequence[ModelDirectory],
        classes: ClassTable,
        split: str,
        *,
        batch_size: int | None = None,
        precision: str = "float32",
        min_area: int | None = None,
    ) -> None:
        self.partitions = [Partition(models, None)]
        if split == OUT_OF_FOLD:
            models_by_fold = zip(*(find_fold_models(model, run) for model in models), strict=True)
            folds = zip(models_by_fold, run.read_data_record()["folds"], strict=True)
            self.partitions = [Partition(fold_models, set(names)) for fold_models, names in folds]
        self.classes, self.batch_size, self.precision = classes, batch_size, precision
        self.min_area = min(model.min_area for model in models) if min_area is None else min_area
        self._predictors: dict[int, Predictor] = {}

    def get_predictor(self, partition_index: int) -> Predictor:
        if partition_index not in self._predictors:
            models = self.partitions[partition_index].models
            self._predictors[partition_index] = build_predictor(
                models, self.classes, self.batch_size, self.precision, min_area=self.min_area
            )
        return self._predictors[partition_index]

    def partition_samples(self, samples: Sequence[Sample]) -> list[list[int]]:
        """Return the indices of the samples that each partition predicts."""
        return [
            [n for n, sample in enumerate(samples) if names is None or sample.name in names]
            for _, names in self.partitions
        ]

    def reject_training_samples(self, samples: Sequence[Sample]) -> None:
        index_groups = self.partition_samples(samples)
        if sum(map(len, index_groups)) < len(samples):
            raise UserError("Its folds lack some of these images.")
        for (models, _), indices in zip(self.partitions, index_groups, strict=True):
            for model in models if indices else ():
                reject_training_samples(model, [samples[n] for n in indices])

    def predict_samples(self, samples: Sequence[Sample], views: Views) -> Iterator[Prediction]:
        """Yield the predictions in the order of `samples`."""
        partition_by_index = {
            index: partition_index
            for partition_index, indices in enumerate(self.partition_samples(samples))
            for index in indices
        }
        groups = groupby(range(len(samples)), partition_by_index.__getitem__)
        for partition_index, indices in groups:
            predictor = self.get_predictor(partition_index)
            prepare_sample = partial(_prepare_sample, resolution=predictor.resolution)
            prepared = map_in_threads(prepare_sample, [samples[n] for n in indices])
            yield from predictor.iter_predictions(prepared, views)


def _prepare_sample(sample: Sample, resolution: Resolution) -> Sample:
    # In this order, since a change of resolution drops the nodata mask.
    return attach_nodata_mask(sample.with_resolution(resolution))


def score_predictions(
    name: str, predictions: Iterable[Prediction], samples: Sequence[Sample], dataset: Dataset
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the scores, and each image's counts for comparisons."""
    scorer = get_task(dataset.classes).build_scorer(dataset, samples)
    for prediction in track_progress(predictions, len(samples), name):
        scorer.add_prediction(prediction)
    return scorer.compute_scores(), np.array(scorer.by_image)


def refresh_selection_scores(
    dataset: Dataset, run: RunDirectory, resolution: Resolution, has_changes: bool
) -> None:
    """Rescore the models whose stored score was computed on other labels than the current ones."""
    models = run.list_finished_models()
    is_outdated = has_changes or any(model.scored_labels_digest for model in models)
    if not is_outdated or run.lacks_fold_scores:
        return
    split = OUT_OF_FOLD if run.list_folds() else "val"
    try:
        split, samples = load_evaluation_samples(dataset, run, split, resolution)
    except UserError:
        return  # the split has no labels left, so the stored scores remain
    labels_digest = compute_fingerprint(collect_digests(samples)) if has_changes else None
    for model in (model for model in models if model.is_scored or split == "val"):
        if model.scored_labels_digest != labels_digest:
            scored_model = ScoredModel(run, [model], dataset.classes, split)
            predictions = scored_model.predict_samples(samples, Views())
            _, counts = score_predictions(model.name, predictions, samples, dataset)
            model.write_score(model.min_area, counts.sum(0), labels_digest=labels_digest)


class InferenceProfiler:
    """Times each architecture on one image, if the run's models have several architectures."""

    def __init__(self, models: Sequence[ModelDirectory], sample: Sample, precision: str) -> None:
        self.sample, self.precision = sample, precision
        self.is_enabled = len(set(map(self._get_architecture, models))) > 1
        self.costs: dict[str, dict[str, float]] = {}  # by model name
        self._seconds: dict[tuple[object, ...], float] = {}  # by architecture

    @staticmethod
    def _get_architecture(model: ModelDirectory) -> tuple[object, ...]:
        fields = (*ARCHITECTURE_FIELDS, "size", "crop")
        return tuple(getattr(model.spec.settings, field) for field in fields)

    def measure_cost(self, model: ModelDirectory, loaded: Predictor) -> None:
        """Add the model's latency and file size to `costs`. `loaded` supplies its networks."""
        if not self.is_enabled:
            return
        if (key := self._get_architecture(model)) not in self._seconds:
            # As `load` predicts: one image at a time, and without cached features.
            predictor = build_predictor(
                [model], loaded.codec.classes, 1, self.precision, False, loaded.base_models
            )
            samples = [self.sample.drop_ground_truth().with_resolution(predictor.resolution)]
            durations = timeit.repeat(
                lambda: list(predictor.iter_predictions(samples, Views())), repeat=4, number=1
            )
            self._seconds[key] = statistics.median(durations[1:])
        megabytes = model.file.stat().st_size / 1e6
        self.costs[model.name] = {"milliseconds": 1e3 * self._seconds[key], "megabytes": megabytes}
