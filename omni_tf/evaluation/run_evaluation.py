"""Scoring a run's models side by side, comparing them, and writing the metrics and the report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from omni_tf.config import ViewOptions
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.config.settings import METRICS, OUT_OF_FOLD, Views
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.groups import find_independent_units
from omni_tf.datasets.samples import Prediction, Sample, are_labels_sparse
from omni_tf.evaluation.samples import (
    find_label_changes,
    load_evaluation_samples,
    reject_training_duplicates,
    require_same_classes,
)
from omni_tf.evaluation.scoring import (
    InferenceProfiler,
    ScoredModel,
    refresh_selection_scores,
    score_predictions,
)
from omni_tf.evaluation.verdict import Groups, can_compare, compare_counts, compare_students
from omni_tf.inference.predictor import require_same_resolution
from omni_tf.report import figures, images, tables
from omni_tf.report.descriptions import describe_device, describe_model, describe_views
from omni_tf.report.page import Case, Results, build_case, write_report
from omni_tf.report.summary import describe_images, format_summary
from omni_tf.runtime.events import OutputWritten, emit_event
from omni_tf.runtime.files import write_json
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.storage import ModelDirectory, RunDirectory, select_best_model
from omni_tf.storage.data_changes import is_same_source
from omni_tf.tasks.task import compute_image_scores

MAX_PANEL_ROWS = 5
CASE_COUNT = 3
OUT_OF_FOLD_CASE_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Which models to score on which split, and how they predict. The defaults are `run`'s."""

    split: str | None = None
    model_names: Sequence[str] = ()
    ensemble_names: Sequence[str] = ()
    is_data_requested: bool = False  # by --data or --images, instead of the run's stored sources
    tta: bool = False
    view_options: ViewOptions = field(default_factory=ViewOptions)
    batch_size: int | None = None
    precision: str = "float32"
    min_area: int | None = None


class RunEvaluation:
    """One evaluation of a run. The constructor loads and validates the samples to score."""

    def __init__(self, run: RunDirectory, dataset: Dataset, config: EvaluationConfig) -> None:
        self.run, self.dataset, self.config = run, dataset, config
        self.models = _select_models(run, config)
        self.members = {model.name: [model] for model in self.models}
        if config.ensemble_names:
            ensemble = run.list_finished_models(config.ensemble_names)
            require_same_resolution(ensemble)
            self.members["+".join(config.ensemble_names)] = ensemble
        self.tta_views = {
            name: resolve_views(config.view_options, members[0].spec.settings, tta=True)
            for name, members in self.members.items()
        }
        self.resolution = Resolution.from_settings(self.models[0].spec.settings)
        self.split, self.samples = load_evaluation_samples(
            dataset, run, config.split, self.resolution
        )
        log_samples(dataset, self.split, self.samples)
        self._reject_leaked_samples()
        self.compared_split, self.compared_samples = self._select_compared_samples()

        self.panels = _Panels(self.samples, dataset)
        self.profiler = InferenceProfiler(self.models, self.samples[0], config.precision)
        self.scores: dict[str, dict[str, Any]] = {}
        self.counts: dict[str, np.ndarray] = {}
        self.compared_counts: dict[str, np.ndarray] = {}

    def write_results(self) -> Results:
        """Score and compare the models, and write metrics.json, the figures and report.html."""
        log_status("device", describe_device())
        label_changes = find_label_changes(self.dataset, self.run, self.resolution)
        if is_same_source(self.run.read_data_record(), self.dataset):
            refresh_selection_scores(self.dataset, self.run, self.resolution, bool(label_changes))
        for name in self.members:
            self._score_model(name)
        self._store_missing_counts()

        best_model = select_best_model(self.models)
        best = self._build_scored_model(self.run, [best_model])
        cases = self._select_extreme_cases(best, self.counts[best_model.name])
        is_out_of_fold = self.split == OUT_OF_FOLD
        folds = list(filter(None, best.partition_samples(self.samples))) if is_out_of_fold else []
        metrics = self._build_metrics(best_model, folds)
        tables.log_score_tables(metrics, self.dataset.classes, self.models)
        if label_changes:
            metrics["label_changes"] = label_changes
        if folds:
            metrics |= {"folds": len(folds), "doubtful": [case.name for case in cases["Worst"]]}
        if parent := self.run.read_data_record()["earlier"]:
            parent_run = RunDirectory(parent["run"])
            metrics["earlier"] = self._compare_with_parent(parent_run, best_model, folds)
        for line in format_summary(self.models, metrics, self.dataset.classes):
            logger.info(line)
        return self._write_files(metrics, cases)

    def _build_scored_model(
        self, run: RunDirectory, members: Sequence[ModelDirectory]
    ) -> ScoredModel:
        return ScoredModel(
            run,
            members,
            self.dataset.classes,
            self.split,
            batch_size=self.config.batch_size,
            precision=self.config.precision,
            min_area=self.config.min_area,
        )

    def _reject_leaked_samples(self) -> None:
        if self.split == "train":
            return
        for members in self.members.values():
            self._build_scored_model(self.run, members).reject_training_samples(self.samples)
        if self.split != OUT_OF_FOLD:
            reject_training_duplicates(self.run, self.samples)

    def _select_compared_samples(self) -> tuple[str, list[Sample]]:
        """Return the split for the verdicts: val if the default test split is too small for one."""
        is_default = not (self.config.split or self.config.is_data_requested)
        if self.split == "test" and is_default and not can_compare(self.samples):
            with suppress(UserError):  # the run has no val split
                _, val_samples = load_evaluation_samples(
                    self.dataset, self.run, "val", self.resolution, allow_out_of_fold=False
                )
                if can_compare(val_samples):
                    return "val", val_samples
        return self.split, self.samples

    def _score_model(self, name: str) -> None:
        """Score one model or ensemble, and add its column to the panels."""
        members, samples, dataset = self.members[name], self.samples, self.dataset
        model = self._build_scored_model(self.run, members)
        if len(members) == 1:
            predictor = model.get_predictor(0)
            log_status(name, describe_model(members[0].spec.settings, predictor.base_models[0]))
            self.profiler.measure_cost(members[0], predictor)

        cells: list[Image.Image] = []
        predictions = self.panels.collect_cells(model.predict_samples(samples, Views()), cells)
        scores, counts = score_predictions(name, predictions, samples, dataset)
        self.scores[name], self.counts[name] = scores, counts
        if self.compared_samples is not samples:
            predictions = model.predict_samples(self.compared_samples, Views())
            _, counts = score_predictions(name, predictions, self.compared_samples, dataset)
        self.compared_counts[name] = counts

        if model.min_area:
            log_status(name, f"objects under {model.min_area:,} pixels are dropped")
            scores["min_area"] = model.min_area
        if not members[0].is_seed_repeat or len(self.models) == 1:
            metric = METRICS[dataset.classes.task].for_labels(are_labels_sparse(samples))
            title = f"{name} ({tables.format_percent(scores[metric.key])} {metric.title})"
            self.panels.columns[title] = cells
        if self.config.tta:
            log_status(name, f"+tta averages {describe_views(self.tta_views[name])}")
            predictions = model.predict_samples(samples, self.tta_views[name])
            scores["tta"], _ = score_predictions(f"{name} +tta", predictions, samples, dataset)

    def _store_missing_counts(self) -> None:
        """Store the counts of models that lack them, if exactly the run's val split was scored."""
        if self.config.is_data_requested or self.config.min_area or self.run.list_folds():
            return
        if [sample.name for sample in self.samples] == list(self.run.read_data_record()["val"]):
            for model in self.models:
                if not model.is_scored:
                    model.write_score(0, self.counts[model.name].sum(0))

    def _select_extreme_cases(
        self, model: ScoredModel, counts: np.ndarray
    ) -> dict[str, list[Case]]:
        """Return the images with the highest and the lowest scores, by heading."""
        scores = compute_image_scores(counts)
        order = [int(n) for n in np.argsort(-scores, kind="stable") if np.isfinite(scores[n])]
        worst_count = OUT_OF_FOLD_CASE_COUNT if self.split == OUT_OF_FOLD else CASE_COUNT
        best = order[: min(CASE_COUNT, math.ceil(len(order) / 2))]
        worst = order[len(best) :][::-1][:worst_count]
        predictions = model.predict_samples([self.samples[n] for n in best + worst], Views())
        cases = [
            build_case(prediction, scores[index], self.dataset.classes)
            for index, prediction in zip(best + worst, predictions, strict=True)
        ]
        return {"Best": cases[: len(best)], "Worst": cases[len(best) :]}

    def _build_metrics(self, best_model: ModelDirectory, folds: Groups) -> dict[str, Any]:
        units = find_independent_units(self.compared_samples)
        comparisons = compare_students(self.models, self.compared_counts, units, folds)
        scope = {"split": self.compared_split, "images": len(self.compared_samples)}
        selection_split = OUT_OF_FOLD if self.run.list_folds() else "val"
        metrics = describe_samples(self.dataset, self.split, self.samples) | {
            "models": self.scores,
            "arithmetic": self.config.precision,
            "best_on_val": best_model.name,
            "comparisons": [row | scope for row in comparisons],
            "chosen_by": None if self.run.lacks_fold_scores else selection_split,
        }
        if collapsed := [model.name for model in self.models if model.has_collapsed]:
            metrics["collapsed"] = collapsed
        return metrics | ({"costs": self.profiler.costs} if self.profiler.costs else {})

    def _compare_with_parent(
        self, parent_run: RunDirectory, best_model: ModelDirectory, folds: Groups
    ) -> dict[str, Any]:
        """Compare with the best model of the run in --from, or return why that is impossible."""
        try:
            parent_model = parent_run.get_best_model()
            require_same_classes(self.dataset, parent_run)
            baseline = self._build_scored_model(parent_run, [parent_model])
            baseline.reject_training_samples(self.samples)
        except UserError as error:
            return {"run": str(parent_run.path), "why_not": str(error)}
        predictions = baseline.predict_samples(self.samples, Views())
        activity = f"previous {parent_model.name}"
        scores, counts = score_predictions(activity, predictions, self.samples, self.dataset)
        units = find_independent_units(self.samples)
        return {
            "run": str(parent_run.path),
            "model": parent_model.name,
            "labeled": len(parent_run.read_data_record()["train"]),
            "scores": scores,
            "split": self.split,
            **compare_counts([self.counts[best_model.name]], [counts], units, folds),
        }

    def _write_files(self, metrics: dict[str, Any], cases: dict[str, list[Case]]) -> Results:
        run, panels = self.run, self.panels
        metrics_path = run.resolve_result_path(run.metrics_path)
        with run.write_result(metrics_path) as temporary_path:
            write_json(temporary_path, metrics)
        emit_event(OutputWritten(metrics_path, "the scores"))

        curves_path = run.resolve_result_path(run.figures_directory / "curves.png")
        with run.write_result(curves_path) as temporary_path:
            figures.draw_curves(self.models, run.read_data_record(), temporary_path)
        emit_event(OutputWritten(curves_path, "the training curves"))

        panels_path = run.resolve_result_path(run.figures_directory / "panels.png")
        with run.write_result(panels_path) as temporary_path:
            figures.draw_panels(panels.columns, panels.names, self.dataset.classes, temporary_path)
            panels_png = temporary_path.read_bytes()
        emit_event(OutputWritten(panels_path, "example predictions"))
        return write_report(run, self.models, metrics, cases, panels_png)


class _Panels:
    """The cells of panels.png: a row for each of a few samples, and a column for each model."""

    def __init__(self, samples: Sequence[Sample], dataset: Dataset) -> None:
        rows = samples[:: math.ceil(len(samples) / MAX_PANEL_ROWS)]
        self.names, self.classes = [sample.name for sample in rows], dataset.classes
        self.columns = {
            "image": [images.render_thumbnail(sample) for sample in rows],
            "ground truth": [images.render_ground_truth(sample, self.classes) for sample in rows],
        }

    def collect_cells(
        self, predictions: Iterable[Prediction], cells: list[Image.Image]
    ) -> Iterator[Prediction]:
        """Yield `predictions`, and append a rendering to `cells` for those that have a row."""
        for prediction in predictions:
            sample = prediction.sample
            if sample.name in self.names:
                cells.append(images.render_labels(sample, prediction.labels, self.classes))
            yield prediction


def _select_models(run: RunDirectory, config: EvaluationConfig) -> list[ModelDirectory]:
    if config.model_names:
        return run.list_finished_models(config.model_names)
    models = run.list_comparable_models()
    if omitted := [model.name for model in run.list_finished_models() if model not in models]:
        names = format_truncated_list(omitted)
        logger.warning(f"The scores omit {names}, which did not train in all folds.")
    return models


def describe_samples(dataset: Dataset, split: str, samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the keys of metrics.json that say what was scored."""
    description = {"data": dataset.source, "split": split, "images": len(samples)}
    return description | ({"sparse_labels": True} if are_labels_sparse(samples) else {})


def log_samples(dataset: Dataset, split: str, samples: Sequence[Sample]) -> None:
    description = describe_images(len(samples), split)
    log_status("data", f"{dataset.source}: {description}, at their original size")
