"""Stored pseudo-labels: the teachers label the pool, and uncertain images and pixels are dropped.

A student with on-line labels needs none of this, since `Objective` labels each of its batches.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from omni_tf.config import Selection
from omni_tf.config.settings import METRICS, StudentSettings
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.decoding.cache import BUDGET_VARIABLE, store_within_budget
from omni_tf.datasets.decoding.masks import count_pairs
from omni_tf.datasets.samples import PseudoLabel, Sample
from omni_tf.inference.labeler import Labeler, open_label_store
from omni_tf.inference.predictor import GROUP_SIZE
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.report import figures
from omni_tf.report.descriptions import describe_views
from omni_tf.report.images import save_previews
from omni_tf.report.tables import format_pseudo_label_table
from omni_tf.runtime.cancellation import cancel_on_signals
from omni_tf.runtime.events import get_observer, track_progress
from omni_tf.runtime.files import compute_fingerprint, read_json, remove_path, write_json
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import ModelDirectory
from omni_tf.tasks.catalog import get_task
from omni_tf.tasks.segmentation.store import UNPACKED_DIRECTORY
from omni_tf.tasks.task import Task

PLOTTED_IMAGES = 50  # of val; a subset suffices for the calibration plot

Row = dict[str, Any]  # the name, the scores of a PseudoLabel and, after selection, kept

CONFIDENCE_LEVELS = np.arange(256) / 255
BIN_COUNT = 10


def write_pseudo_labels(data: PreparedData, model: ModelDirectory, beam: str | None) -> None:
    """Store the teachers' labels of the pool and their selection, if the model reads such."""
    distillation, pool = model.spec.distillation, data.pool.samples
    if not distillation:
        return
    remove_path(model.pseudo_labels / UNPACKED_DIRECTORY)  # it may be of another --size
    if not distillation.student.reads_store:
        return
    model.link_pseudo_labels()
    labeler = Labeler(model.path)
    pending = labeler.find_pending(pool)
    if not pending and model.selection_path.exists():
        return

    teachers = " and ".join(model.spec.teachers)
    action = "labeling" if pending else "using the stored labels of"
    views = describe_views(labeler.views)
    log_status(model.name, f"{action} {len(pool):,} images: {teachers}, {views}")
    if 0 < len(pending) < len(pool):
        log_status(model.name, f"resuming after {len(pool) - len(pending):,} labeled images")
    if data.split.val and not (model.path / "confidence.png").exists():
        val = data.split.val[:: len(data.split.val) // PLOTTED_IMAGES + 1]
        bins = count_correct_labels(labeler.predict_labels(val), val, get_task(data.classes))
        write_json(model.path / "confidence.json", bins)
        figures.draw_calibration(bins, teachers, model.path / "confidence.png")
    if pending:
        _label_samples(model, labeler, pending, beam)
    labeler.store.record_files(sample.name for sample in pool)

    rows: list[Row] = [
        {"name": sample.name, **labeler.store.read_scores(sample.name)} for sample in pool
    ]
    save_previews(model, labeler.store, pool, [row["confidence"] for row in rows])
    seed = model.spec.settings.seed
    selection = select_rows(rows, distillation.select, distillation.keep, seed)
    write_json(model.selection_path, selection, durable=True)


def _label_samples(
    model: ModelDirectory, labeler: Labeler, samples: Sequence[Sample], beam: str | None
) -> None:
    if beam is None:
        message = "The pseudo-labels so far are saved."
        with cancel_on_signals(get_observer().cancellation):
            written = labeler.write_labels(samples)
            for _ in track_progress(written, len(samples), "pseudo-labeling", message):
                pass
        return

    from omni_tf.inference.beam import label_with_beam

    label_with_beam(model.path, samples, GROUP_SIZE, beam)
    if missing := labeler.find_pending(samples):
        raise UserError(
            f"Beam's workers left {len(missing):,} images without a label in "
            f"{model.pseudo_labels}. They must see that directory at the same path."
        )


def load_pseudo_labeled(data: PreparedData, model: ModelDirectory) -> list[Sample]:
    """Return a student's selected images, with their labels filtered by confidence."""
    if not model.spec.student:
        return []
    store = open_label_store(model, data.classes)
    samples, kept_levels = list(data.pool.samples), np.ones((256, 256), bool)
    if store.student.reads_store:
        names = {row["name"] for row in read_json(model.selection_path) if row["kept"]}
        samples = [sample for sample in samples if sample.name in names]
        histograms = map_in_threads(store.compute_histogram, samples)
        histogram = np.zeros((256, 256), np.int64)
        for sample_histogram in track_progress(histograms, len(samples), "counting labels"):
            histogram += sample_histogram
        kept_levels = compute_kept_levels(histogram, store.student)
        if not (kept_counts := (histogram * kept_levels).sum(1)).any():
            raise UserError("No pseudo-label lies in --band after --drop. Widen the band.")
        log_status(model.name, f"learns from {len(samples):,} pseudo-labeled images")
        item_name, label_counts = (
            METRICS[data.classes.task].item_name,
            data.split.count_training_labels(),
        )
        counts = label_counts, histogram.sum(1), kept_counts
        logger.info(f"\n{format_pseudo_label_table(item_name, data.classes.names, *counts)}\n")
    pool_entries = [sample.cache_entry for sample in data.pool.samples]
    if streamed_count := store_within_budget([s.cache_entry for s in samples], pool_entries):
        logger.warning(
            f"{streamed_count:,} images exceed {BUDGET_VARIABLE}; each step decodes them."
        )
    masks = data.pool.annotations
    return [store.attach_labels(sample, kept_levels, masks.get(sample.name)) for sample in samples]


def select_rows(rows: Sequence[Row], method: Selection, keep: int, seed: int) -> list[Row]:
    """Return the rows with `kept` set on the `keep` least uncertain images, or on random ones."""

    def get_sort_key(row: Row) -> Any:
        return row[method] if method in row else compute_fingerprint(seed, row["name"])

    kept = {row["name"] for row in sorted(rows, key=get_sort_key)[:keep]}
    return [row | {"kept": row["name"] in kept} for row in rows]


def compute_kept_levels(histogram: np.ndarray, student: StudentSettings) -> np.ndarray:
    """Return whether each (class, confidence level) is kept.

    The fraction `student.drop` is dropped for each class, so that rare classes survive. A level
    that straddles that fraction is kept.
    """
    dropped = histogram.cumsum(1) <= student.drop * histogram.sum(1, keepdims=True)
    low, high = student.band
    return (
        ~(dropped & (student.drop > 0)) & (low <= CONFIDENCE_LEVELS) & (high >= CONFIDENCE_LEVELS)
    )


def count_correct_labels(
    labels: Iterable[PseudoLabel], samples: Sequence[Sample], task: Task
) -> list[dict[str, Any]]:
    """Return the number of labels and of correct labels in each bin of confidence."""
    counts = np.zeros((256, 256), np.int64)
    for label, sample in zip(labels, samples, strict=True):
        is_correct, is_labeled, levels = task.evaluate_pseudo_label(label, sample)
        counts += count_pairs(np.where(is_labeled, is_correct, VOID).astype(np.uint8), levels)
    bin_by_level = np.minimum(CONFIDENCE_LEVELS * BIN_COUNT, BIN_COUNT - 1).astype(int)
    incorrect, correct = (np.bincount(bin_by_level, row).astype(int).tolist() for row in counts[:2])
    return [
        {
            "from": n / BIN_COUNT,
            "to": (n + 1) / BIN_COUNT,
            "labels": incorrect[n] + correct[n],
            "right": correct[n],
        }
        for n in range(BIN_COUNT)
    ]
