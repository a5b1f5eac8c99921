"""The steps, pool and seeds of `run`, and its estimated duration.

Without --minutes, timings determine only the estimate, so load never changes the models.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from omni_tf.config.pipeline import StageConfig
from omni_tf.config.settings import Settings
from omni_tf.config.training_options import RunOptions

FAST_TIME_FRACTION = 0.55  # what --fast takes of --minutes
CPU_SEEDS, GPU_SEEDS = 2, 3
# Factors on the default steps and pool. They are coarse, so that timing noise seldom changes them.
BUDGET_SCALES = [2 ** (n / 4) for n in range(8, -49, -1)]
MIN_STEPS = 20
OVERRUN_FACTOR = 1.2
PASSES_PER_POOL_IMAGE = 4  # how often a student should see each stored pseudo-label
MIN_TUNING_STEPS, MAX_TUNING_STEPS = 200, 20_000
FROZEN_TIME_FRACTION = 0.4  # of the budget, if fine-tuning follows

# The cost of the remaining work, in units of what is measured. These are fitted to runs on a CPU.
PASSES_PER_STEP = 3  # a training step costs about three forward passes of its batch
PASSES_PER_TARGET = 2  # to predict an unlabeled image within a step, and build its targets
PASSES_PER_AUGMENTATION = 2  # to augment a labeled image for a frozen encoder
STARTUP_COST_FACTOR = 3  # building, compiling, saving and loading a model, over its first step
SECONDS_PER_MEGAPIXEL = 0.05  # to read a mask at full size, and to upsample and score labels
REPORT_SECONDS = 5.0
RANKING_MODELS = 3  # whose disagreement ranks the suggestions


class StepTiming(NamedTuple):
    """Durations in seconds on this machine."""

    first_step: float  # includes compilation
    step: float  # on labeled images alone
    encoding: float = 0.0  # of one tile by a frozen encoder


@dataclass(frozen=True)
class Workload:
    """The amount of data and of requested work. An image that fits the input is one tile."""

    labeled: int  # tiles
    val: int  # tiles
    scored: int  # tiles
    unlabeled: int  # images
    tiles_per_image: float
    megapixels: float  # of the scored images at full size
    control: bool
    tta: int  # views
    float32_slowdown: float  # of scoring, over the precision of training
    default_pool: int  # images
    max_ranked: int  # images, for the suggestions
    max_cached: int  # tiles
    folds: int = 0
    seeds: int = 1  # of each student and control
    can_compare: bool = True  # whether val or test is large enough for a verdict
    requested_pool: int | None = None
    has_fixed_pool: bool = False  # whether the schedule must keep `requested_pool`

    def without_comparisons(self) -> "Workload":
        return replace(self, control=False, folds=0, seeds=1)


class TimedStages(NamedTuple):
    """Consecutive stages that train one network, with its measured timing."""

    timing: StepTiming
    stages: Sequence[StageConfig]

    @property
    def first_settings(self) -> Settings:
        return self.stages[0].settings

    @property
    def students(self) -> list[StageConfig]:
        return [stage for stage in self.stages if stage.student]

    @property
    def augmented_copies(self) -> int:
        return max(stage.settings.augmented_copies for stage in self.stages)

    def scale_steps(self, steps: int) -> "TimedStages":
        """Return the stages with `steps` for the first one, and the others in proportion."""
        first_steps = self.first_settings.steps
        stages = [
            stage.with_settings(steps=max(1, round(stage.settings.steps * steps / first_steps)))
            for stage in self.stages
        ]
        return TimedStages(self.timing, stages)


@dataclass(frozen=True)
class Schedule:
    """What `run` fixes before it trains."""

    steps: int  # of the teacher; those of the students follow from them
    pool: int | None  # the maximum number of unlabeled images
    seconds: float  # the estimate for all phases
    tuning_steps: int = 0  # of fine-tuning the encoder afterwards
    seeds: int = 1  # of each student and control before that
    model_seconds: float = 0  # the estimate until the first report
    skips_comparisons: bool = False  # whether --minutes leaves no time for controls and folds


def estimate_seconds(timed: TimedStages, workload: Workload, pool: int | None) -> float:
    """Estimate the time to train, validate and score these stages, and to rank the pool."""
    timing, first = timed.timing, timed.first_settings
    pool_tiles = min(pool or workload.unlabeled, workload.unlabeled) * workload.tiles_per_image
    pass_seconds = timing.step / PASSES_PER_STEP / first.batch_size
    predict_seconds = pass_seconds * math.prod(first.input_size) / math.prod(first.trained_shape)
    inference_seconds = predict_seconds + timing.encoding
    augment_seconds = PASSES_PER_AUGMENTATION * predict_seconds
    scored_tiles = workload.scored + workload.val

    def estimate_model(settings: Settings, extra_passes: float = 0) -> float:
        validation_count = -(-settings.steps // settings.validation_interval)
        scoring_seconds = scored_tiles / (1 + workload.folds) * predict_seconds
        scoring_seconds += workload.tta * workload.scored * inference_seconds
        return (
            STARTUP_COST_FACTOR * timing.first_step
            + settings.steps * pass_seconds * (PASSES_PER_STEP * settings.batch_size + extra_passes)
            + validation_count * workload.val * predict_seconds
            + workload.float32_slowdown * scoring_seconds
            + SECONDS_PER_MEGAPIXEL * workload.megapixels
        )

    split_seconds = first.augmented_copies * augment_seconds
    seed_seconds = timed.augmented_copies * (1 + workload.control) * augment_seconds
    for stage in timed.stages:
        if not (student := stage.student):
            split_seconds += estimate_model(stage.settings)
            continue
        target_passes = PASSES_PER_TARGET * (student.weighting + student.is_online)
        extra_passes = target_passes * student.count_unlabeled(stage.settings.batch_size)
        semi_supervised_fraction = (
            stage.settings.count_semi_supervised_steps(student) / stage.settings.steps
        )
        seed_seconds += estimate_model(stage.settings, semi_supervised_fraction * extra_passes)
        seed_seconds += workload.control * estimate_model(stage.settings)
        view_area = stage.views.count * float(np.mean(np.square(stage.views.scales)))
        label_seconds = predict_seconds if view_area == 1 else view_area * inference_seconds
        split_seconds += student.reads_store * pool_tiles * label_seconds

    # In float32, validation and scoring share their features.
    validated_tiles = workload.val if workload.float32_slowdown > 1 else 0
    encoded_tiles = workload.labeled + timed.augmented_copies + validated_tiles + pool_tiles
    encoded_tiles += workload.float32_slowdown * scored_tiles
    ranked_tiles = min(pool_tiles, workload.max_ranked * workload.tiles_per_image)
    return (
        (1 + workload.folds) * (split_seconds + workload.seeds * seed_seconds)
        + encoded_tiles * timing.encoding
        + RANKING_MODELS * ranked_tiles * predict_seconds
    )


def build_schedule(budget_scale: float, timed: TimedStages, workload: Workload) -> Schedule:
    """Return the schedule with `budget_scale` times the default steps and pool."""
    default_steps = timed.first_settings.steps
    steps = max(round(budget_scale * default_steps), min(MIN_STEPS, default_steps))
    timed, pool = timed.scale_steps(steps), workload.requested_pool
    if timed.first_settings.frozen and not workload.has_fixed_pool:
        free_tiles = workload.max_cached - workload.labeled - workload.val - timed.augmented_copies
        max_pool = free_tiles / workload.tiles_per_image
        pool = max(1, int(min(budget_scale * workload.default_pool, max_pool)))
    elif budget_scale != 1 and timed.students and not workload.has_fixed_pool:
        stage = timed.students[0]
        unlabeled_per_step = stage.settings.get_sub_batch_sizes(stage.student)[1]
        pool = max(1, stage.settings.steps * unlabeled_per_step // PASSES_PER_POOL_IMAGE)
    first_workload = replace(workload.without_comparisons(), max_ranked=0)
    model_seconds = estimate_seconds(timed, first_workload, pool) + REPORT_SECONDS
    report_count = 1 + (workload != workload.without_comparisons())
    seconds = estimate_seconds(timed, workload, pool) + report_count * REPORT_SECONDS
    return Schedule(steps, pool, seconds, seeds=workload.seeds, model_seconds=model_seconds)


def find_budget_scale(
    seconds: float, budget_scales: Sequence[float], timed: TimedStages, workload: Workload
) -> float:
    """Return the first of `budget_scales` whose schedule fits `seconds`.

    If none comes near, the images dominate the cost, so a small overrun buys much more training.
    """
    costs = {scale: build_schedule(scale, timed, workload).seconds for scale in budget_scales}
    min_cost = min(costs.values())
    is_unreachable = min_cost > OVERRUN_FACTOR * seconds
    max_cost = OVERRUN_FACTOR * min_cost if is_unreachable else max(seconds, min_cost)
    return next(scale for scale, cost in costs.items() if cost <= max_cost)


def add_fine_tuning(
    schedule: Schedule, tuning: TimedStages, workload: Workload, seconds: float | None
) -> Schedule:
    """Add as many steps of fine-tuning as keep the total within `seconds`, or else the default."""

    def estimate_total(steps: int) -> float:
        tuning_seconds = estimate_seconds(tuning.scale_steps(steps), workload, schedule.pool)
        return schedule.seconds + tuning_seconds

    step_counts = range(MIN_TUNING_STEPS, MAX_TUNING_STEPS + 1, 50)
    if seconds is None:
        steps = tuning.first_settings.steps
    elif feasible_count := bisect.bisect(step_counts, seconds, key=estimate_total):
        steps = step_counts[feasible_count - 1]
    else:
        return schedule
    return replace(schedule, seconds=estimate_total(steps), tuning_steps=steps)


def choose_seed_count(
    timed: TimedStages, workload: Workload, options: RunOptions, on_gpu: bool
) -> int:
    """Return the seeds of the heads that a verdict needs. Each fold already has another seed."""
    has_verdict = timed.students and workload.control and workload.can_compare
    is_adjustable = timed.first_settings.frozen and not (options.has_fixed_steps or workload.folds)
    if options.seeds or options.from_run or not (has_verdict and is_adjustable):
        return options.seeds or 1
    return GPU_SEEDS if on_gpu else CPU_SEEDS


def reduce_workload(
    timed: TimedStages, workload: Workload, options: RunOptions, seconds: float
) -> Workload:
    """Drop seeds, and then folds and controls, until the heads' default steps fit `seconds`.

    Seeds and folds that `options` request are kept.
    """
    if options.seeds or not timed.first_settings.frozen:
        return workload
    candidates = [replace(workload, seeds=count) for count in range(workload.seeds, 0, -1)]
    candidates += [] if options.folds else [workload.without_comparisons()]
    fitting = (item for item in candidates if build_schedule(1, timed, item).seconds <= seconds)
    return next(fitting, candidates[-1])


def choose_schedule(
    timed: TimedStages,
    time_fine_tuning: Callable[[], TimedStages],
    workload: Workload,
    options: RunOptions,
    on_gpu: bool,
    elapsed_seconds: float,
) -> Schedule:
    """Return the default schedule, or one that fits --minutes. Neither includes --fast.

    `time_fine_tuning` is slow, so it is called only where fine-tuning may follow.
    """
    is_frozen = timed.first_settings.frozen
    tuning_workload = replace(workload, seeds=options.seeds or 1)  # too slow to repeat by default
    workload = replace(workload, seeds=choose_seed_count(timed, workload, options, on_gpu))
    if not options.minutes:
        default = build_schedule(1, timed, workload)
        if on_gpu and is_frozen and not options.has_fixed_steps:
            return add_fine_tuning(default, time_fine_tuning(), tuning_workload, None)
        return default

    seconds = 60 * get_main_minutes(options) - elapsed_seconds
    scale = find_budget_scale(FROZEN_TIME_FRACTION * seconds, BUDGET_SCALES, timed, workload)
    if is_frozen and scale >= 1:  # fine-tuning never shortens the heads' training
        heads = build_schedule(scale, timed, workload)
        schedule = add_fine_tuning(heads, time_fine_tuning(), tuning_workload, seconds)
        if schedule.tuning_steps:
            return schedule
    reduced = reduce_workload(timed, workload, options, seconds)
    scale = find_budget_scale(seconds, BUDGET_SCALES, timed, reduced)
    is_skipped = (reduced.control, reduced.folds) != (workload.control, workload.folds)
    return replace(build_schedule(scale, timed, reduced), skips_comparisons=is_skipped)


def get_main_minutes(options: RunOptions) -> float:
    """Return the part of --minutes that --fast leaves to the other stages; 0 if it is unset."""
    minutes = float(options.minutes or 0)
    return (1 - FAST_TIME_FRACTION) * minutes if options.fast else minutes


def choose_fast_schedule(
    timed: TimedStages, workload: Workload, minutes: float | None, pool: int
) -> Schedule:
    """Return the schedule of the small network and its control, on the heads' `pool`."""
    workload = replace(workload, requested_pool=pool, has_fixed_pool=True)
    if not minutes:
        return build_schedule(1, timed, workload)
    seconds = 60 * FAST_TIME_FRACTION * minutes
    return build_schedule(
        find_budget_scale(seconds, BUDGET_SCALES, timed, workload), timed, workload
    )
