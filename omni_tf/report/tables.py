"""Tables of scores and counts, for the console and the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omni_tf.config.settings import METRICS, Metric
from omni_tf.datasets.classes import ClassTable
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import escape_surrogates
from omni_tf.storage import ModelDirectory

SCORE_COLUMNS = {
    "miou": "mIoU",
    "pck": "PCK@0.2",
    "pixel_accuracy": "pixel acc",
    "precision": "precision",
    "recall": "recall",
    "mean_category_iou": "category IoU",
    "mean_iiou": "iIoU",
    "mean_category_iiou": "category iIoU",
}
POOLED_COLUMNS = {"pooled_iou": "pooled IoU (std)", "pooled_dice": "pooled Dice (std)"}
DETAIL_COLUMNS = {
    "iou": "IoU",
    "dice": "Dice",
    "class_precision": "precision",
    "class_recall": "recall",
}
ScoresByModel = Mapping[str, Mapping[str, Any]]


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned."""
    rows = [[escape_surrogates(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def get_scored_metric(metrics: Mapping[str, Any], task: str) -> Metric:
    """Return the metric of the scores in `metrics`, the content of metrics.json."""
    return METRICS[task].for_labels("sparse_labels" in metrics)


def log_score_tables(
    metrics: Mapping[str, Any], classes: ClassTable, models: Sequence[ModelDirectory] = ()
) -> None:
    """Log the scores by model, and then by class."""
    metric = get_scored_metric(metrics, classes.task)
    score_table = format_table(build_score_rows(metrics["models"], metric, models))
    class_table = format_table(build_class_rows(metrics["models"], metric, classes))
    logger.info(f"\n{score_table}\n\n{class_table}\n")


def build_score_rows(
    scores_by_model: ScoresByModel, metric: Metric, models: Sequence[ModelDirectory] = ()
) -> list[list[str]]:
    """Return a header row, and a row of scores for each model."""
    first_scores = next(iter(scores_by_model.values()))
    score_keys = [key for key in SCORE_COLUMNS if key in first_scores]
    # Pooled scores hide errors on a small foreground, so only the thesis recipe reports them.
    has_thesis = any(model.spec.settings.recipe == "thesis" for model in models)
    pooled_keys = [key for key in POOLED_COLUMNS if has_thesis and key in first_scores]
    headers = SCORE_COLUMNS | POOLED_COLUMNS | {"miou": metric.title}
    rows = [["model", *(headers[key] for key in score_keys + pooled_keys)]]
    for name, scores in _iter_with_tta(scores_by_model):
        pooled_cells = (f"{scores[key]:.4f} ({scores[key + '_std']:.4f})" for key in pooled_keys)
        rows.append([name, *(format_percent(scores[key]) for key in score_keys), *pooled_cells])
    return rows


def build_cost_rows(metrics: Mapping[str, Any], metric: Metric) -> list[list[str]]:
    """Return a header row, and each model's score, latency and file size."""
    rows = [["model", metric.title, "ms per image", "MB"]]
    for name, cost in metrics["costs"].items():
        score = format_percent(metrics["models"][name][metric.key])
        rows.append([name, score, f"{cost['milliseconds']:,.0f}", f"{cost['megabytes']:.1f}"])
    return rows


def build_class_rows(
    scores_by_model: ScoresByModel, metric: Metric, classes: ClassTable
) -> list[list[str]]:
    names, scores = zip(*_iter_with_tta(scores_by_model), strict=True)
    headers = ["+tta" if name.endswith(" +tta") else name for name in names]
    class_scores = [model_scores[metric.per_class_key] for model_scores in scores]
    rows = [
        [label, *(format_percent(model_scores[label]) for model_scores in class_scores)]
        for label in classes.foreground_first
    ]
    return [[metric.title.removeprefix("m"), *headers], *rows]


def build_detail_rows(scores: Mapping[str, Any], classes: ClassTable) -> list[list[str]]:
    """Return one model's scores for each class."""
    rows = (
        [name, *(format_percent(scores[key][name]) for key in DETAIL_COLUMNS)]
        for name in classes.foreground_first
    )
    return [["class", *DETAIL_COLUMNS.values()], *rows]


def format_pseudo_label_table(
    header: str, names: Sequence[str], labeled: np.ndarray, predicted: np.ndarray, kept: np.ndarray
) -> str:
    """Return a table of label counts by class, which marks classes that are rarely predicted."""
    labeled, predicted = labeled[: len(names)], predicted[: len(names)]
    rows = [[header, "% of labels", "% of pseudo-labels", "% of those kept", ""]]
    for name, labeled_count, predicted_count, kept_count in zip(
        names, labeled, predicted, kept, strict=False
    ):
        labeled_fraction = labeled_count / max(labeled.sum(), 1)
        predicted_fraction = predicted_count / predicted.sum()
        percents = f"{100 * labeled_fraction:.2f}", f"{100 * predicted_fraction:.2f}"
        kept_percent = format_percent(kept_count / predicted_count if predicted_count else None)
        warning = "collapsing" if predicted_fraction < labeled_fraction / 4 else ""
        rows.append([name, *percents, kept_percent, warning])
    return format_table(rows)


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def _iter_with_tta(scores_by_model: ScoresByModel) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, scores in scores_by_model.items():
        yield name, scores
        if "tta" in scores:
            yield f"{name} +tta", scores["tta"]
