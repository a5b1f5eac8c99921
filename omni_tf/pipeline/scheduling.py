"""The schedule of a `run`: measured on this machine once, and then stored in the run."""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import keras
import numpy as np

from omni_tf.config import RunOptions, ViewOptions
from omni_tf.config.pipeline import PipelineConfig, StageConfig
from omni_tf.config.resolution.pipeline import resolve_fine_tuning_stage, resolve_run_config
from omni_tf.config.resolution.schedule import (
    Schedule,
    StepTiming,
    TimedStages,
    Workload,
    choose_fast_schedule,
    choose_schedule,
    get_main_minutes,
)
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.config.settings import Settings
from omni_tf.datasets.samples import Sample
from omni_tf.evaluation.verdict import can_compare
from omni_tf.models.catalog import load_pretrained
from omni_tf.models.feature_extraction import ENCODER_THREADS
from omni_tf.pipeline.active_learning import MIN_CANDIDATES
from omni_tf.pipeline.model_training import create_run_network, open_feature_cache
from omni_tf.pipeline.oom_fallback import format_oom_hint, list_fallback_specs
from omni_tf.pipeline.preparation import PreparedData
from omni_tf.runtime import events
from omni_tf.runtime.backend import OutOfMemoryError, get_device, translate_oom_errors
from omni_tf.runtime.cancellation import CancellationToken, Cancelled
from omni_tf.runtime.files import compute_fingerprint
from omni_tf.runtime.logs import logger
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import ModelSpec, RunDirectory
from omni_tf.storage.feature_cache import FeatureCache
from omni_tf.tasks.catalog import get_task
from omni_tf.training.batches import build_region, load_padded_images, tile_samples
from omni_tf.training.feature_batches import compute_default_pool
from omni_tf.training.input_pipeline import TrainingData
from omni_tf.training.trainer import NonFiniteLossError, Trainer

FLOAT32_SLOWDOWN = 1.7  # of prediction, on a device with half precision
MIN_BENCHMARK_STEPS, MAX_BENCHMARK_STEPS, BENCHMARK_SECONDS = 3, 24, 1.0
BENCHMARK_IMAGES = 2 * ENCODER_THREADS


@dataclass(frozen=True)
class Scheduler:
    """Sets the lengths of `run`'s stages.

    A schedule is stored under a key of the options and labels. A resumed run must reuse it, since
    another timing under --minutes, or another device, would ask for other models.
    """

    options: RunOptions
    geometry: Geometry
    data: PreparedData
    run: RunDirectory
    start_time: float

    def schedule_stages(self, unscheduled: PipelineConfig) -> tuple[PipelineConfig, Schedule]:
        """Return the config with the scheduled steps, seeds and fine-tuning, and the schedule."""
        options, folds = self.options, self.data.split.folds
        key_values: list[object] = [get_main_minutes(options), options.has_fixed_steps]
        key_values += [options.pool, options.has_fixed_pool, options.control]
        key_values += [options.seeds, folds] if options.seeds or folds else []
        models = [unscheduled.stages[0].settings, *map(_get_student_key, unscheduled.students)]
        key = compute_fingerprint(key_values, models, self._label_digests)
        if stored := self.run.read_schedules().get(key):
            schedule = Schedule(**stored)
            _emit_schedule("run", schedule, is_restored=True)
        else:
            schedule = self._measure_schedule(unscheduled)
            self.run.add_schedule(key, asdict(schedule))

        context, has_unlabeled = self.data.context, bool(unscheduled.students)
        config = resolve_run_config(options, self.geometry, context, has_unlabeled, schedule)
        if schedule.tuning_steps:
            stage = resolve_fine_tuning_stage(options, context, config)
            config = replace(config, fine_tuning=stage.with_settings(steps=schedule.tuning_steps))
        return config, schedule

    def schedule_fast_stage(self, config: PipelineConfig, pool_size: int) -> PipelineConfig:
        """Set the steps of --fast. They have a separate key, so a finished run can add it."""
        options, fast = self.options, config.fast
        if not fast:
            return config
        if options.student_steps:
            return replace(config, fast=fast.with_settings(steps=options.student_steps))
        minutes = float(options.minutes or 0)
        key_values = minutes, options.control, self.data.split.folds, _get_student_key(fast)
        key = compute_fingerprint(key_values, self._label_digests)
        if key not in self.run.read_schedules():
            network = create_run_network(self.run, fast.settings, self.data.classes)
            workload = self._build_workload(config.stages[0].settings, max_cached=0)
            if not config.cross_validates:
                workload = workload.without_comparisons()
            timed = self._time_stages(network, [fast])
            schedule = choose_fast_schedule(timed, workload, options.minutes, pool_size)
            self.run.add_schedule(key, asdict(schedule))
        schedule = Schedule(**self.run.read_schedules()[key])
        _emit_schedule("fast", schedule)
        return replace(config, fast=fast.with_settings(steps=schedule.steps))

    @property
    def _label_digests(self) -> dict[str, list[str]]:
        return self.data.record["train"] | self.data.record["val"]

    def _measure_schedule(self, config: PipelineConfig) -> Schedule:
        stages, split = [config.stages[0], *config.students], self.data.split
        teacher, max_cached = stages[0].settings, 0
        network = create_run_network(self.run, teacher, self.data.classes)
        if teacher.frozen and teacher.backbone:  # so that the benchmark's features are reused
            load_pretrained(network, teacher.backbone, teacher.weights_directory)
            # Raises now if the cache is too small, before a tiny pool is stored in the schedule.
            longest = max((stage.settings for stage in stages), key=lambda s: s.augmented_copies)
            required = [*split.labeled, *split.val, *self.data.pool.samples[:1]]
            cache = open_feature_cache(network, longest, required)
            max_cached = cache.get_capacity(teacher.input_size)

        def time_fine_tuning() -> TimedStages:
            stage = resolve_fine_tuning_stage(self.options, self.data.context, config)
            return self._time_stages(network, [stage])

        workload = self._build_workload(teacher, max_cached)
        timed, on_gpu = self._time_stages(network, stages), get_device().is_gpu
        schedule = choose_schedule(
            timed, time_fine_tuning, workload, self.options, on_gpu, self._elapsed_seconds
        )
        schedule = replace(
            schedule,
            seconds=schedule.seconds + self._elapsed_seconds,
            model_seconds=schedule.model_seconds + self._elapsed_seconds,
        )
        _emit_schedule("run", schedule)
        self._explain_duration(schedule)
        return schedule

    @property
    def _elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def _time_stages(self, network: keras.Model, stages: Sequence[StageConfig]) -> TimedStages:
        """Time the first stage's step, with the largest batch that fits the memory."""
        settings = stages[0].settings
        data = TrainingData(self.data.classes, self.data.split.labeled)

        def time_spec(spec: ModelSpec) -> TimedStages:
            with translate_oom_errors(format_oom_hint(spec)):
                timing = measure_step_timing(network, data, spec.settings)
            step_seconds = timing.step * settings.batch_size / spec.settings.batch_size
            return TimedStages(timing._replace(step=step_seconds), stages)

        *larger_specs, smallest = list_fallback_specs(ModelSpec("teacher", settings), stages[0])
        for spec in larger_specs:
            with suppress(OutOfMemoryError):
                return time_spec(spec)
            gc.collect()
        return time_spec(smallest)

    def _build_workload(self, teacher: Settings, max_cached: int) -> Workload:
        def count_tiles(samples: Sequence[Sample]) -> int:
            return len(tile_samples(samples, teacher.input_size))

        options, split, pool = self.options, self.data.split, self.data.pool
        scored = split.labeled * 2 if split.folds else split.test or split.val
        subset = pool.samples[:: len(pool.samples) // 1000 + 1]
        precision = teacher.precision or get_device().precision
        return Workload(
            labeled=count_tiles(split.labeled),
            val=count_tiles(split.val),
            scored=count_tiles(scored),
            unlabeled=pool.available_count,
            tiles_per_image=count_tiles(subset) / len(subset) if subset else 1,
            megapixels=sum(math.prod(sample.size) for sample in scored) / 1e6,
            control=options.control and bool(pool.samples),
            tta=options.tta * resolve_views(ViewOptions(), teacher, tta=True).count,
            float32_slowdown=1 if precision == "float32" else FLOAT32_SLOWDOWN,
            default_pool=compute_default_pool(
                split.labeled, teacher.input_size, teacher.task, teacher.plan
            ),
            max_ranked=MIN_CANDIDATES * get_task(self.data.classes).can_suggest,
            max_cached=max_cached,
            folds=len(split.folds),
            can_compare=can_compare(split.val) or can_compare(split.test),
            requested_pool=options.pool,
            has_fixed_pool=options.has_fixed_pool,
        )

    def _explain_duration(self, schedule: Schedule) -> None:
        if schedule.skips_comparisons and self.data.split.folds:
            logger.warning(
                "--minutes leaves no time for the folds, so no labeled image is held out to score "
                "the models. --folds 0 holds out val instead."
            )
        elif schedule.skips_comparisons:
            logger.warning(
                "--minutes leaves no time for a control, so the run will not tell whether the "
                "unlabeled images helped."
            )
        if schedule.seconds > 1.1 * 60 * (get_main_minutes(self.options) or math.inf):
            logger.warning(
                "The estimate exceeds the time budget, since all labeled, val and test images and "
                "any --pool are used. A smaller --size is faster."
            )


def _get_student_key(stage: StageConfig) -> tuple[object, ...]:
    return stage.settings, stage.student, stage.from_teacher, stage.views


def _emit_schedule(scope: str, schedule: Schedule, is_restored: bool = False) -> None:
    seconds, tuning_steps = schedule.seconds, schedule.tuning_steps
    events.emit_event(
        events.ScheduleChosen(
            scope, seconds, schedule.seeds, tuning_steps, is_restored, schedule.model_seconds
        )
    )


def measure_step_timing(network: keras.Model, data: TrainingData, settings: Settings) -> StepTiming:
    """Train briefly on one device and one labeled image. `network` keeps its weights."""
    batch_size = max(1, settings.batch_size // get_device().count)
    steps = min(max(settings.steps, MIN_BENCHMARK_STEPS), MAX_BENCHMARK_STEPS)
    settings = replace(settings, batch_size=batch_size, steps=steps)
    nonempty = (
        s for s in data.labeled if s.ground_truth and s.ground_truth.count_labels()[:-1].any()
    )
    sample = next(nonempty, data.labeled[0])
    cache = open_feature_cache(network, settings, [sample]) if settings.frozen else None
    timestamps: list[float] = []
    token = CancellationToken()

    def record_time(event: events.Event) -> None:
        if isinstance(event, events.TrainingStarted | events.StepCompleted):
            timestamps.append(time.perf_counter())
        has_enough_steps = len(timestamps) > MIN_BENCHMARK_STEPS
        if has_enough_steps and timestamps[-1] - timestamps[1] > BENCHMARK_SECONDS:
            token.cancel()

    observer = events.Observer(record_time, token)
    trainer = Trainer(
        network, replace(data, labeled=[sample]), settings, features=cache, observer=observer
    )
    with suppress(Cancelled, NonFiniteLossError):
        trainer.train()
    first_step, *later_steps = np.diff(timestamps).tolist()
    encoding = _measure_encoding_time(cache, sample, settings) if cache else 0.0
    return StepTiming(first_step, float(np.median(later_steps or [first_step])), encoding)


def _measure_encoding_time(cache: FeatureCache, sample: Sample, settings: Settings) -> float:
    tile = sample, build_region((0, 0), settings.input_size)
    (image,) = load_padded_images([tile], 1, settings.input_size)
    cache.encode(image)  # compiles, if the cache has had all features so far
    start = time.perf_counter()
    list(map_in_threads(cache.encode, [image] * BENCHMARK_IMAGES, ENCODER_THREADS))
    return (time.perf_counter() - start) / BENCHMARK_IMAGES
