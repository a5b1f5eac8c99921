"""Sentences that state the verdict, the comparisons and the best model's scores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from omni_tf.config.settings import OUT_OF_FOLD, Metric
from omni_tf.datasets.classes import ClassTable
from omni_tf.report import tables
from omni_tf.runtime.messages import format_truncated_list
from omni_tf.storage import ModelDirectory, select_best_model
from omni_tf.tasks.task import MIN_COMPARISON_GROUPS, MIN_COMPARISON_IMAGES

BETTER, WORSE, UNCLEAR, UNKNOWN = "better", "worse", "not clearly better", "cannot tell"
VERDICT_DESCRIPTIONS = {
    BETTER: "the unlabeled images helped",
    WORSE: "the unlabeled images did harm",
    UNCLEAR: "the unlabeled images brought no measurable gain",
}
ComparisonRow = Mapping[str, Any]  # an element of `comparisons` in metrics.json


class Verdict(NamedTuple):
    kind: str  # BETTER, WORSE, UNCLEAR or UNKNOWN
    headline: str
    reason: str


def compute_verdict(models: Sequence[ModelDirectory], metrics: Mapping[str, Any]) -> Verdict:
    """Return the verdict on the best student that has a control, preferring multi-seed ones."""
    title = tables.get_scored_metric(metrics, models[0].spec.settings.task).title
    students = {model.name: model for model in models if model.spec.distillation}
    rows = {row["student"]: row for row in metrics["comparisons"] if row["role"] == "control"}
    unknown = UNKNOWN, "Cannot tell whether the unlabeled images helped"
    if not students:
        hint = "Add unlabeled images, and run distill --control."
        return Verdict(*unknown, f"No student is scored. {hint}")
    if not rows:
        return Verdict(*unknown, describe_missing_control(", ".join(students)))
    multi_seed_names = [name for name, row in rows.items() if row["seeds"] > 1]
    row = rows[select_best_model(students[name] for name in multi_seed_names or rows).name]
    gain = f"{row['student']} minus {row['rival']}, which trained as long on the labels alone: "
    gain += format_difference(row, title)
    image_description = describe_images(row["images"], row["split"])
    if metrics["split"] == "train":
        return Verdict(*unknown, f"{gain}. But these are the images that both trained on.")
    if not row["interval"]:
        scenes = f"{MIN_COMPARISON_GROUPS} or more unrelated scenes"
        requirement = f"{MIN_COMPARISON_IMAGES} or more, from {scenes}"
        reason = f"{gain}. {image_description} are too few; it takes {requirement}."
        return Verdict(*unknown, reason)
    if row["verdict"] == UNKNOWN:
        hint = "Another seed may reverse that. Repeat the command with --seeds 3 to find out."
        return Verdict(*unknown, f"{gain}, on {image_description}. {hint}")
    headline = VERDICT_DESCRIPTIONS[row["verdict"]].capitalize()
    return Verdict(row["verdict"], headline, f"{gain}, on {image_description}.")


def describe_images(count: int, split: str) -> str:
    kind = "labeled images, by cross-validation" if split == OUT_OF_FOLD else f"{split} images"
    return f"{count:,} {kind}"


def describe_recommendation(models: Sequence[ModelDirectory], metrics: Mapping[str, Any]) -> str:
    """Return which model to use, for a reader who does not know the roles."""
    best = next(model for model in models if model.name == metrics["best_on_val"])
    collapsed = metrics.get("collapsed", [])
    has_learned = best.spec.student and best.name not in collapsed
    sources = "your labels and the unlabeled images" if has_learned else "your labels alone"
    warning = f"{format_truncated_list(collapsed)} collapsed and was stopped. " if collapsed else ""
    return f"{warning}Use {best.name}, which learned from {sources}"


def describe_best_model(metrics: Mapping[str, Any], classes: ClassTable, metric: Metric) -> str:
    """Return the best model's score, led by its foreground IoUs if there is a background class."""
    best = metrics["best_on_val"]
    scores = metrics["models"][best]
    selection = {
        "val": f"The best model on val is {best}.",
        OUT_OF_FOLD: f"The best model out of fold is {best}.",
        None: "Cross-validation has not compared the models.",
    }[metrics["chosen_by"]]
    prefix = f"{selection} On {describe_images(metrics['images'], metrics['split'])}"
    if metrics["split"] == "train":
        prefix += ", which overstate its accuracy since it trained on them"
    mean = f"{tables.format_percent(scores[metric.key])} {metric.title}"
    if "sparse_labels" in metrics:
        return (
            f"{prefix}, it scores {mean}. That is its agreement with scribbles, clicks or boxes, "
            "and says little about its outlines. Three full masks would give a true score."
        )
    if not classes.has_background:
        return f"{prefix}, it scores {mean}."
    class_scores = [
        f"{tables.format_percent(scores['iou'][name])} for {name}"
        for name in classes.foreground_first[:-1]
    ]
    pixel_counts = np.sum(scores["confusion"], axis=1)
    background_iou = pixel_counts[classes.background] / max(pixel_counts.sum(), 1)
    empty_score = tables.format_percent(background_iou / max(np.count_nonzero(pixel_counts), 1))
    return (
        f"{prefix}, its IoU is {format_truncated_list(class_scores, 4)}. With the background that "
        f"makes {mean}, where predicting nothing would score {empty_score}."
    )


def describe_label_changes(changes: Sequence[str]) -> str:
    return (
        f"The labels have changed since training: {'; '.join(changes)}. The scores and the choice "
        "of the best model use the current labels. Repeat omni-tf run to train on them."
    )


def format_difference(row: ComparisonRow, title: str) -> str:
    text = f"{100 * row['gain']:+.1f} {title}"
    if row["interval"]:
        low, high = (100 * bound for bound in row["interval"])
        unit = "fold models" if row.get("split") == OUT_OF_FOLD else "seeds"
        seeds = f"{row['seeds']} {unit}" if row["seeds"] > 1 else "one seed"
        text += f" (95% interval {low:+.1f} to {high:+.1f}, from {seeds})"
    return text


def describe_missing_control(student: str) -> str:
    return (
        f"{student} has no control yet: a model that trains as long on the labels alone. Until "
        "`run` or `distill --control` has trained one, a gain may only come from longer training."
    )


def format_comparisons(models: Sequence[ModelDirectory], metrics: Mapping[str, Any]) -> list[str]:
    """Return a line for each comparison of a student, and one for the run in --from."""
    title, lines = tables.get_scored_metric(metrics, models[0].spec.settings.task).title, []

    def format_comparison(first: str, second: str, row: ComparisonRow) -> str:
        subject = f"{first} minus {second}"
        if row.get("split", metrics["split"]) != metrics["split"]:
            subject += f" on {describe_images(row['images'], row['split'])}"
        return f"{subject}: {format_difference(row, title)}. {_describe_conclusion(row)}."

    rows = metrics["comparisons"]
    for student in (model.name for model in models if model.spec.distillation):
        student_rows = [row for row in rows if row["student"] == student]
        lines += [format_comparison(student, row["rival"], row) for row in student_rows]
        if not any(row["role"] == "control" and student in row["models"] for row in rows):
            lines.append(describe_missing_control(student))
    if (parent := metrics.get("earlier")) and "why_not" in parent:
        lines.append(f"{parent['run']} cannot be compared: {parent['why_not']}")
    elif parent:
        baseline = f"{parent['model']} of {parent['run']}"
        lines.append(format_comparison(metrics["best_on_val"], baseline, parent))
    return lines


def _describe_conclusion(row: ComparisonRow) -> str:
    if not row["interval"]:
        return "There are too few images to tell"
    if row["verdict"] == UNKNOWN:
        return f"It is {'ahead' if row['gain'] > 0 else 'behind'} with this seed"
    if row.get("role") == "control":
        return f"It is {row['verdict']}: {VERDICT_DESCRIPTIONS[row['verdict']]}"
    return f"It is {row['verdict']}"


def format_summary(
    models: Sequence[ModelDirectory], metrics: Mapping[str, Any], classes: ClassTable
) -> list[str]:
    """Return the lines that `evaluate` logs after its score tables."""
    scores = metrics["models"][metrics["best_on_val"]]
    metric = tables.get_scored_metric(metrics, classes.task)
    lines = [describe_best_model(metrics, classes, metric), ""]
    if "dice" in scores:
        lines += [tables.format_table(tables.build_detail_rows(scores, classes)), ""]
    if "costs" in metrics:
        lines += [tables.format_table(tables.build_cost_rows(metrics, metric)), ""]
    if "doubtful" in metrics:
        names = format_truncated_list(metrics["doubtful"])
        lines.append(
            f"Check these labels, with which the model agrees least: {names}. "
            "After correcting any, repeat `run`."
        )
    if "label_changes" in metrics:
        lines.append(describe_label_changes(metrics["label_changes"]))
    recommendation = f"{describe_recommendation(models, metrics)}. It is the default of `predict`."
    return [*lines, *format_comparisons(models, metrics), recommendation]
