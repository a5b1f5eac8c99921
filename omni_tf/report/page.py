"""report.html: a self-contained page without scripts, and its summary for notebooks."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.samples import Prediction
from omni_tf.report import descriptions, figures, images, summary, tables
from omni_tf.runtime.events import OutputWritten, emit_event
from omni_tf.runtime.messages import escape_surrogates
from omni_tf.storage import ModelDirectory, RunDirectory, select_best_model
from omni_tf.tasks.catalog import get_task, parse_stored_classes

MAX_CONFUSION_CLASSES = 40


class Results(dict[str, Any]):
    """The content of metrics.json, which a notebook shows as tables and images."""

    html = ""

    def _repr_html_(self) -> str:
        return self.html


class Case(NamedTuple):
    """One scored image, with JPEG renderings of its ground truth, prediction and errors."""

    name: str
    score: float
    images: dict[str, bytes]  # by caption


def build_case(prediction: Prediction, score: float, classes: ClassTable) -> Case:
    sample = prediction.sample
    renderings = {
        "image": images.render_thumbnail(sample),
        "ground truth": images.render_ground_truth(sample, classes),
        "prediction": images.render_labels(sample, prediction.labels, classes),
        "errors": images.render_errors(prediction, classes),
    }
    encoded = {caption: images.encode_jpeg(image) for caption, image in renderings.items()}
    return Case(sample.name, score, encoded)


def write_report(
    run: RunDirectory,
    models: Sequence[ModelDirectory],
    metrics: Mapping[str, Any],
    cases: Mapping[str, Sequence[Case]],
    panels_png: bytes,
) -> Results:
    """Write report.html, and return `metrics` with an HTML summary for notebooks."""
    context = _build_context(run, models, metrics) | _build_student_context(models)
    report_path = run.resolve_result_path(run.report_path)
    page = _load_template("page.html").render(context, cases=cases)
    with run.write_result(report_path) as temporary_path:
        temporary_path.write_text(escape_surrogates(page), encoding="utf-8")
    emit_event(OutputWritten(report_path, "the report"))
    html = _load_template("notebook.html").render(context, panels=panels_png, path=report_path)
    results = Results(metrics)
    results.html = escape_surrogates(html)
    return results


def _build_context(
    run: RunDirectory, models: Sequence[ModelDirectory], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    record, scores = run.read_data_record(), metrics["models"]
    classes = parse_stored_classes(record)
    metric = tables.get_scored_metric(metrics, classes.task)
    best_scores = scores[metrics["best_on_val"]]
    has_details = "dice" in best_scores
    return {
        "run": run,
        "record": record,
        "metrics": metrics,
        "metric": metric,
        "models": models,
        "class_names": classes.foreground_first,
        "colors": dict(zip(classes.names, classes.get_palette(), strict=False)),
        "verdict": summary.compute_verdict(models, metrics),
        "recommendation": summary.describe_recommendation(models, metrics),
        "comparison_lines": summary.format_comparisons(models, metrics),
        "best_line": summary.describe_best_model(metrics, classes, metric),
        "image_description": summary.describe_images(metrics["images"], metrics["split"]),
        "error_legend": get_task(classes).build_error_legend(),
        "score_rows": tables.build_score_rows(scores, metric, models),
        "class_rows": tables.build_class_rows(scores, metric, classes),
        "detail_rows": tables.build_detail_rows(best_scores, classes) if has_details else [],
        "cost_rows": tables.build_cost_rows(metrics, metric) if "costs" in metrics else [],
        "confusion_rows": _compute_confusion_rows(best_scores, classes.names),
        "curves": figures.render_curves(models, record),
        "ranking": run.read_suggestions(),
    }


def _build_student_context(models: Sequence[ModelDirectory]) -> dict[str, Any]:
    """Return the pseudo-label previews and the calibration plot of the best student with any."""
    students = [m for m in models if m.spec.distillation and images.read_previews(m)]
    if not students:
        return {"student": None}
    student = select_best_model(students)
    plot_path = student.path / "confidence.png"
    return {
        "student": student,
        "previews": images.read_previews(student),
        "calibration": plot_path.read_bytes() if plot_path.exists() else None,
    }


def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("omni_tf", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "percent": tables.format_percent,
        "inline": _to_data_uri,
        "difference": summary.format_difference,
        "label_changes": summary.describe_label_changes,
        "network": descriptions.describe_network,
        "training": descriptions.describe_training,
    }
    return environment.get_template(name)


def _compute_confusion_rows(
    scores: Mapping[str, Any], names: Sequence[str]
) -> list[tuple[str, list[float]]]:
    """Return, for each ground-truth class, the fraction of its pixels predicted as each class."""
    if "confusion" not in scores:
        return []
    counts = np.array(scores["confusion"])
    by_frequency = np.argsort(-(counts.sum(0) + counts.sum(1)), kind="stable")
    class_indices = np.sort(by_frequency[:MAX_CONFUSION_CLASSES])
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return [(names[row], fractions[row, class_indices].tolist()) for row in class_indices]


def _to_data_uri(encoded_image: bytes) -> str:
    image_format = "png" if encoded_image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(encoded_image).decode()}"
