"""From a `DataRequest` to the split and the unlabeled pool that all stages share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from omni_tf.config import StudentOptions, TrainingOptions
from omni_tf.config.recipes import get_recipe
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.sizes import (
    Geometry,
    adjust_for_thin_class,
    build_teacher_geometry,
    choose_plan,
)
from omni_tf.config.settings import METRICS
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.external_masks import load_partial_masks
from omni_tf.datasets.split import Split, sample_image_sizes
from omni_tf.datasets.unlabeled import UnlabeledPool, load_unlabeled_pool
from omni_tf.pipeline.check import describe_decoding, log_decoding
from omni_tf.report.descriptions import describe_device
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.logs import log_status, logger
from omni_tf.storage import RunDirectory
from omni_tf.storage.data_changes import DataRecord
from omni_tf.storage.data_request import DataRequest
from omni_tf.training.feature_batches import compute_default_pool

SIZE_TOLERANCE = 0.1


@dataclass(frozen=True)
class PreparedData:
    request: DataRequest
    split: Split
    pool: UnlabeledPool

    @classmethod
    def load(cls, request: DataRequest, split: Split, max_unlabeled: int | None) -> "PreparedData":
        pool = load_unlabeled_pool(split, request.unlabeled_directories, max_unlabeled)
        return cls(request, split, pool)

    @property
    def classes(self) -> ClassTable:
        return self.split.dataset.classes

    @cached_property
    def record(self) -> DataRecord:
        return self.request.build_record(self.split)

    @property
    def context(self) -> TrainingContext:
        classes, is_demo, labeled = self.classes, self.request.is_demo, self.split.labeled
        context = TrainingContext(
            classes.task, len(labeled), get_device(), is_demo, classes.can_flip, len(classes)
        )
        return context._replace(sparse_count=sum(sample.has_sparse_labels for sample in labeled))

    def with_partial_masks(self, directory: str | Path | None) -> "PreparedData":
        if not directory:
            return self
        dataset, resolution = self.split.dataset, self.split.resolution
        masks = load_partial_masks(
            Path(directory), dataset, self.pool.unlabeled_samples, resolution
        )
        log_status("data", f"{len(masks):,} unlabeled images have a partial mask")
        return replace(
            self, pool=replace(self.pool, annotations={**self.pool.annotations, **masks})
        )

    def without_unlabeled(self) -> "PreparedData":
        return replace(self, pool=replace(self.pool, samples=[]))

    def select_fold(self, names: Collection[str]) -> "PreparedData":
        """Return the data of the fold that holds out these labeled images."""
        fold = self.split.build_fold(names)
        return replace(self, split=fold, pool=self.pool.exclude_fold(fold))

    def log_summary(self) -> None:
        split, item_plural = self.split, METRICS[self.classes.task].item_plural
        log_status(
            "data",
            f"{split.dataset.source}: {len(self.classes)} {item_plural}, "
            f"{len(split.labeled):,} labeled, {self.pool.available_count:,} unlabeled, "
            f"{len(split.val):,} val, {len(split.test):,} test",
        )
        log_decoding(describe_decoding(split))
        for note in (*split.notes, *self.pool.notes):
            logger.warning(note)
        log_status("device", describe_device())


def resolve_pool_size(
    options: StudentOptions, split: Split, geometry: Geometry, is_frozen: bool
) -> int | None:
    """Return the maximum number of unlabeled images. A frozen encoder takes a subset by default."""
    if options.has_fixed_pool or not is_frozen:
        return options.pool
    task = split.dataset.classes.task
    return compute_default_pool(split.labeled, geometry.input_size, task, geometry.plan)


def read_split(options: TrainingOptions, request: DataRequest) -> tuple[Geometry, Split]:
    """Return the teacher's geometry, and the split at it. The split may still have problems."""
    classes = request.dataset.classes
    task, plan = classes.task, _resolve_plan(options, len(classes))
    choose_geometry = partial(
        build_teacher_geometry, options, task, demo=request.is_demo, plan=plan
    )
    geometry, split = request.measure_and_split(choose_geometry)
    # The papers' recipes fix their sizes, and built-in data is prepared at a size that suits it.
    is_adjustable = not (options.size or options.crop) and options.recipe in (None, "default")
    is_adjustable = is_adjustable and not get_recipe(task, "default").size
    is_builtin = request.is_demo or request.dataset.is_cityscapes
    if not is_adjustable or is_builtin or not split.labeled:
        return geometry, split
    class_name, width = split.find_thinnest_class()
    adjusted = adjust_for_thin_class(geometry, width, sample_image_sizes(split.training_examples))
    if adjusted == geometry:
        return geometry, split
    adjusted = _reuse_similar_size(adjusted, RunDirectory(options.run))
    split = request.reload_at_resolution(split, Resolution.from_settings(adjusted))
    note = (
        f"At the default working resolution, {class_name} would be {width:.1f} pixels wide and "
        f"break up, so the images are {'cut into tiles' if adjusted.crop else 'kept larger'}. "
        "--size and --crop override this."
    )
    return adjusted, replace(split, notes=[*split.notes, note])


def _resolve_plan(options: TrainingOptions, class_count: int) -> str:
    """Return the plan of the run's heads, so that any device can resume it, or the device's."""
    models = [] if options.overwrite else RunDirectory(options.run).list_models()
    plans = (model.spec.settings.plan for model in models if model.spec.settings.frozen)
    return next(plans, None) or choose_plan(options.precision, get_device(), class_count)


def _reuse_similar_size(geometry: Geometry, run: RunDirectory) -> Geometry:
    """Keep a model's size, and so its cached features, when corrected masks barely change it."""
    for settings in (model.spec.settings for model in run.list_models()):
        is_comparable = geometry.size and settings.size and settings.crop == geometry.crop
        if is_comparable and np.allclose(settings.size or 0, geometry.size or 0, SIZE_TOLERANCE):
            return geometry._replace(size=settings.size)
    return geometry
