"""PNG figures: training curves, prediction panels, label overlays and calibration."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from omni_tf.datasets.annotations import Annotation
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.samples import Sample
from omni_tf.report import images
from omni_tf.runtime.files import write_atomically
from omni_tf.runtime.messages import escape_surrogates
from omni_tf.storage import ModelDirectory
from omni_tf.storage.data_changes import DataRecord
from omni_tf.tasks.catalog import get_task

# A "$" in a class or file name must not start a formula.
disable_math_text = matplotlib.rc_context({"text.parse_math": False})


@disable_math_text
def draw_curves(models: Sequence[ModelDirectory], record: DataRecord, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    _plot_curves(models, record, *figure.subplots(1, 2))
    _save_figure(figure, path)


@disable_math_text
def render_curves(models: Sequence[ModelDirectory], record: DataRecord) -> dict[str, bytes]:
    """Return the curves as two PNGs by title, which a narrow page can stack."""
    figures = [Figure(figsize=(5.5, 3.8), layout="constrained") for _ in range(2)]
    _plot_curves(models, record, *(figure.subplots() for figure in figures))
    return {figure.axes[0].get_title(): _encode_png(figure) for figure in figures}


def _plot_curves(
    models: Sequence[ModelDirectory], record: DataRecord, loss_axes: Axes, score_axes: Axes
) -> None:
    """Plot each model's history, offset by the steps of the models that initialized it."""
    metric = models[0].spec.settings.metric.for_labels(record["has_sparse_val"])
    by_name = {model.name: model for model in models}
    for index, model in enumerate(models):
        history, start = model.read_history(), model.spec.start
        ancestor_steps: dict[str, int] = {}
        while start and start["name"] in by_name.keys() - ancestor_steps.keys():
            ancestor = by_name[start["name"]]
            ancestor_steps[ancestor.name], start = ancestor.spec.settings.steps, ancestor.spec.start
        column = {key: np.array([row.get(key, 0) for row in history]) for key in history[-1]}
        steps = sum(ancestor_steps.values()) + column["step"]
        style: dict[str, Any] = {"color": f"C{index}", "marker": "."}
        loss_axes.plot(steps, column["loss"], **style)
        if "val_loss" in column:
            loss_axes.plot(steps, column["val_loss"], linestyle="--", **style)
            score_axes.plot(steps, 100 * column[metric.val_key], **style)
        else:
            score_axes.plot(steps[-1], 100 * model.val_score, "o", color=style["color"])
    has_val = "val_loss" in models[0].read_history()[0]
    loss_title = "Loss in training (solid) and on val (dashed)" if has_val else "Loss in training"
    scope = "on val, at the working resolution" if has_val else "out of fold, at the last step"
    loss_axes.set(title=loss_title, xlabel="step")
    score_axes.set(title=f"{metric.title} {scope}", xlabel="step")
    score_axes.legend(score_axes.get_lines(), [escape_surrogates(model.name) for model in models])
    for axes in (loss_axes, score_axes):
        axes.grid(alpha=0.3)


@disable_math_text
def draw_panels(
    columns: Mapping[str, Sequence[Image.Image]],
    row_names: Sequence[str],
    classes: ClassTable,
    path: Path,
) -> None:
    """Draw a grid of images, with a legend of class colors below it."""
    first_column = next(iter(columns.values()))
    heights = [np.clip(cell.height / cell.width, 0.25, 2) for cell in first_column]
    legend_height = _compute_legend_height(classes, len(columns))
    size = (2.8 * len(columns), 2.75 * sum(heights) + 0.2 * len(heights) + legend_height + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(row_names), len(columns), squeeze=False, height_ratios=heights)
    for axes_column, (title, cells) in zip(grid.T, columns.items(), strict=True):
        axes_column[0].set_title(escape_surrogates(title))
        for axes, cell in zip(axes_column, cells, strict=True):
            axes.imshow(cell)
            axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:, 0], row_names, strict=True):
        _set_caption(axes, name)
    _add_legend(figure, classes, len(columns))
    _save_figure(figure, path)


@disable_math_text
def draw_overlays(samples: Sequence[Sample], classes: ClassTable, path: Path) -> None:
    """Draw a grid of the samples, each with its ground truth as an overlay."""
    column_count = min(5, max(2, len(samples)))
    row_count = math.ceil(len(samples) / column_count)
    aspect_ratios = [sample.working_size[0] / sample.working_size[1] for sample in samples]
    row_height = 2.75 * np.clip(np.median(aspect_ratios), 0.25, 2) + 0.25
    legend_height = _compute_legend_height(classes, column_count)
    size = (2.8 * column_count, row_height * row_count + legend_height)
    figure = Figure(figsize=size, layout="constrained")
    for index, sample in enumerate(samples, 1):
        axes = figure.add_subplot(row_count, column_count, index, xticks=[], yticks=[])
        axes.imshow(images.render_ground_truth(sample, classes, opacity=0.5))
        annotation = sample.ground_truth
        kind = f": {annotation.kind}" if isinstance(annotation, Annotation) else ""
        _set_caption(axes, sample.name + kind)
    # Only an overlay of a mask leaves the background transparent.
    has_only_masks = not any(sample.has_sparse_labels for sample in samples)
    _add_legend(figure, classes, column_count, is_overlay=has_only_masks)
    _save_figure(figure, path)


@disable_math_text
def draw_calibration(bins: Sequence[Mapping[str, Any]], teacher: str, path: Path) -> None:
    """Plot the accuracy and the frequency of the teacher's pseudo-labels by confidence."""
    rows = [row for row in bins if row["labels"]]
    centers = [(row["from"] + row["to"]) / 2 for row in rows]
    totals, correct = (np.array([row[key] for row in rows]) for key in ("labels", "right"))
    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.bar(centers, 100 * totals / totals.sum(), 0.09, color="0.8", label="% of all labels")
    axes.plot(centers, 100 * correct / totals, marker="o", label="correct pseudo-labels")
    axes.plot([0, 1], [0, 100], linestyle=":", color="0.4", label="if confidence were accuracy")
    title = f"Pseudo-labels of {escape_surrogates(teacher)}, on val"
    axes.set(title=title, xlabel="confidence", ylabel="%")
    axes.set(xlim=(0, 1), ylim=(0, 102))
    axes.legend(loc="upper left")
    _save_figure(figure, path)


def _set_caption(axes: Axes, name: str) -> None:
    axes.set_xlabel(escape_surrogates(name)[-44:], fontsize=7, labelpad=2)


def _compute_legend_height(classes: ClassTable, column_count: int) -> float:
    return 0.1 + 0.2 * math.ceil((len(classes) + 1) / (2 * column_count))


def _add_legend(
    figure: Figure, classes: ClassTable, column_count: int, is_overlay: bool = False
) -> None:
    legend = get_task(classes).build_legend(is_overlay)
    swatches = [
        Patch(color=f"#{bytes(color).hex()}") if color else Patch(facecolor="none", edgecolor="0.5")
        for _, color in legend
    ]
    names = [escape_surrogates(name)[-16:] for name, _ in legend]
    row_count = math.ceil(len(names) / (2 * column_count))
    style: dict[str, Any] = {"fontsize": 8, "frameon": False, "loc": "outside lower center"}
    figure.legend(swatches, names, ncols=math.ceil(len(names) / row_count), **style)


def _encode_png(figure: Figure) -> bytes:
    with warnings.catch_warnings():
        # A class or file name may use a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # The default level is much slower, and saves only a sixth of the bytes.
        png_options = {"compress_level": 2}
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, pil_kwargs=png_options)
    return buffer.getvalue()


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_encode_png(figure))
