"""The `check` command: the contents of the data, and all its problems."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from omni_tf.config import CheckOptions
from omni_tf.config.resolution.sizes import Geometry, compute_default_size
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import Split
from omni_tf.datasets.unlabeled import UnlabeledPool, load_unlabeled_pool
from omni_tf.datasets.weak_labels import MASK
from omni_tf.pipeline.cross_validation import DEFAULT_FOLDS, can_compare_folds, needs_folds
from omni_tf.report import figures
from omni_tf.report.tables import format_table
from omni_tf.runtime.events import OutputWritten, emit_event
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import format_truncated_list
from omni_tf.storage import RunDirectory
from omni_tf.storage.request_resolution import build_data_request
from omni_tf.tasks.catalog import get_task

MAX_PREVIEW_IMAGES = 20


def check(options: CheckOptions) -> dict[str, Any]:
    """Return the findings, including any `problems`."""
    run = RunDirectory(options.run)
    request = build_data_request(options, run)
    _, split = request.measure_and_split(
        lambda sizes: Geometry(compute_default_size(sizes), None, "bilinear")
    )
    if needs_folds(split) and not (split.is_stored or options.from_run):
        fold_split = replace(request, folds=DEFAULT_FOLDS).build_split(split.resolution)
        if can_compare_folds(fold_split):
            note = (
                "That is the split for `train`. It holds out too few images for a verdict, so "
                f"`run` cross-validates and trains on all {len(fold_split.labeled)} labeled images."
            )
            split = replace(split, notes=[*split.notes, note])
    return report_data(split, load_unlabeled_pool(split, request.unlabeled_directories), run)


def report_data(split: Split, pool: UnlabeledPool, run: RunDirectory) -> dict[str, Any]:
    """Log the findings, draw the labels over a subset of the images, and return the findings."""
    dataset, task = split.dataset, get_task(split.dataset.classes)
    samples = list((split.decoded.samples | pool.decoded.samples).values())
    labeled = [sample for sample in samples if sample.ground_truth]
    sample_counts = [s.ground_truth.count_labels() for s in labeled if s.ground_truth]
    counts = np.reshape(sample_counts, (-1, 256))
    totals = counts.sum(0).astype(int).tolist()
    notes = [*split.notes, *pool.notes]
    if not (split.problems or (split.labeled and (split.val or split.folds))):
        notes.append("Training needs a labeled image to train on and another for val.")
    tagged = [
        replace(sample, ground_truth=pool.annotations[sample.name])
        for sample in pool.unlabeled_samples
        if sample.name in pool.annotations
    ]
    kinds = {s.name: s.ground_truth.kind for s in labeled + tagged if s.ground_truth}
    report = {
        "data": dataset.source,
        "layout": dataset.layout,
        "encoding": next(iter(split.decoded.encodings.values()), task.encoding),
        "reading": describe_decoding(split),
        "labeled": len(labeled),
        "unlabeled": len(samples) - len(labeled) + pool.undecoded_count,
        "annotations": kinds,
        task.unit: dict(zip(dataset.classes.names, totals, strict=False)),
        "void": totals[VOID],
        "used": {
            "train": len(split.labeled),
            "val": len(split.val),
            "test": len(split.test),
            "unlabeled": pool.available_count,
        },
        "sizes": dict(Counter("{}x{}".format(*s.size) for s in samples).most_common()),
        "skipped": split.decoded.skipped + pool.decoded.skipped,
        "notes": notes,
        "problems": split.problems,
    }
    _log_report(report, task.build_count_rows(counts))
    if labeled:
        path = run.resolve_result_path(run.figures_directory / "check.png")
        with run.write_result(path) as temporary_path:
            figures.draw_overlays(
                _select_previews(labeled + tagged), dataset.classes, temporary_path
            )
        emit_event(OutputWritten(path, ""))
    return report


def describe_decoding(split: Split) -> dict[str, list[str]]:
    """Return sentences on how files were paired, and how masks and pixel values were read."""
    levels, value_lines = split.resolution.levels, []
    if levels and levels.bands:
        bands = format_truncated_list(levels.bands)
        value_lines.append(f"the network sees band {bands} of {levels.count}")
    if levels and levels.ranges:
        ranges = format_truncated_list([f"{low:g} to {high:g}" for low, high in levels.ranges])
        value_lines.append(f"values from {ranges} become black to white")
    return {
        "paired": split.dataset.describe_pairs() if split.decoded.encodings else [],
        "masks": split.decoded.encoding_descriptions,
        "values": value_lines,
    }


def log_decoding(descriptions: dict[str, list[str]]) -> None:
    for topic, lines in descriptions.items():
        for line in lines:
            log_status(topic, line)


def _select_previews(samples: Sequence[Sample]) -> list[Sample]:
    """Return evenly spaced samples, equally many of each kind of annotation."""
    by_kind, previews = defaultdict(list), []
    for sample in samples:
        by_kind[sample.ground_truth and sample.ground_truth.kind].append(sample)
    for group in by_kind.values():
        indices = np.linspace(
            0, len(group) - 1, min(MAX_PREVIEW_IMAGES // len(by_kind), len(group))
        )
        previews += [group[index] for index in indices.round().astype(int)]
    return previews


def _log_report(report: dict[str, Any], rows: Sequence[Sequence[str]]) -> None:
    log_status("data", f"{report['data']} ({report['layout']})")
    log_decoding(report["reading"])
    log_status("images", f"{report['labeled']:,} with labels, {report['unlabeled']:,} without")
    kinds = list(dict.fromkeys(report["annotations"].values()))
    for kind in kinds if kinds != [MASK] else ():
        names = [name for name, other in report["annotations"].items() if other == kind]
        log_status("labels", f"{kind} on {len(names):,} images: {format_truncated_list(names, 3)}")
    if not report["problems"]:
        roles = (f"{count:,} {role}" for role, count in report["used"].items())
        log_status("used as", ", ".join(roles))
    sizes = [f"{size} ({count:,})" for size, count in report["sizes"].items()]
    log_status("sizes", format_truncated_list(sizes))
    logger.info(f"\n{format_table(rows)}\n")
    for note in report["notes"]:
        logger.warning(note)
