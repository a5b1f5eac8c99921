"""Fitting the steps, the pool and the seeds of `run` to its time budget."""

from dataclasses import replace

import pytest
from config_helpers import resolve_teacher
from hypothesis import given
from hypothesis import strategies as st

from omni_tf.config import DistillOptions, RunOptions
from omni_tf.config.pipeline import StageConfig
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.schedule import (
    Schedule,
    StepTiming,
    TimedStages,
    Workload,
    choose_schedule,
)
from omni_tf.config.resolution.stages import resolve_student_stage
from omni_tf.runtime.backend import Device
from omni_tf.runtime.messages import UserError

LAPTOP_TIMING, TUNING_TIMING = StepTiming(2, 0.06, 0.12), StepTiming(10, 2)
WORKLOAD = Workload(
    labeled=20,
    val=30,
    scored=100,
    unlabeled=10**6,
    tiles_per_image=1,
    megapixels=17,
    control=True,
    tta=0,
    float32_slowdown=1.7,
    default_pool=240,
    max_ranked=5000,
    max_cached=3000,
)


def make_schedule(timing=LAPTOP_TIMING, workload=WORKLOAD, on_gpu=False, frozen=True, **values):
    options, context = RunOptions(**values), TrainingContext("segmentation", 20, Device())
    teacher = resolve_teacher(device=Device(), frozen=frozen)
    student = resolve_student_stage(DistillOptions(), context, teacher)
    fine_tuning = resolve_student_stage(DistillOptions(frozen=False), context, teacher)
    timed = TimedStages(timing, [StageConfig(settings=teacher), student])
    timed_tuning = TimedStages(TUNING_TIMING, [fine_tuning])
    workload = replace(workload, requested_pool=options.pool, has_fixed_pool=options.has_fixed_pool)
    return choose_schedule(timed, lambda: timed_tuning, workload, options, on_gpu, 0)


@given(st.floats(3, 300), st.booleans())
def test_the_estimate_uses_most_of_the_budget_and_no_more(minutes, frozen):
    timing = LAPTOP_TIMING if frozen else StepTiming(3, 1)
    schedule = make_schedule(timing, frozen=frozen, minutes=minutes)
    assert 0.7 < schedule.seconds / (60 * minutes) <= 1


@given(st.floats(0.01, 100), st.booleans(), st.sampled_from([0, 4]))
def test_timing_changes_only_the_estimate_of_the_default_schedule(slowdown, on_gpu, folds):
    timing = StepTiming(*(slowdown * seconds for seconds in LAPTOP_TIMING))
    workload = replace(WORKLOAD, folds=folds)
    schedule = make_schedule(timing, workload, on_gpu)
    seeds = 1 if folds else 3 if on_gpu else 2
    expected = Schedule(400, 240, 0, 1200 * on_gpu, seeds)
    assert replace(schedule, seconds=0, model_seconds=0) == expected
    assert 0 < schedule.model_seconds < schedule.seconds


def test_a_larger_budget_or_a_gpu_adds_fine_tuning():
    short, long = make_schedule(minutes=5), make_schedule(minutes=90)
    assert not short.tuning_steps and long.tuning_steps and long.pool > 3 * short.pool
    assert make_schedule(on_gpu=True).tuning_steps == 1200
    assert not make_schedule(on_gpu=True, steps=5).tuning_steps


def test_the_estimate_includes_the_encoding_of_every_tile():
    tile_counts = {"labeled": 200, "val": 300, "scored": 1000, "tiles_per_image": 10}
    tiled = make_schedule(workload=replace(WORKLOAD, default_pool=24, **tile_counts), steps=450)
    assert tiled.seconds > make_schedule(steps=450).seconds + 1350 * LAPTOP_TIMING.encoding


def test_the_pool_fits_the_feature_cache():
    assert make_schedule(workload=replace(WORKLOAD, max_cached=400), minutes=90).pool < 400 - 50


def test_an_explicit_pool_does_not_reduce_the_steps_and_selection_uses_all_images():
    default, large = make_schedule(), make_schedule(pool=9000)
    assert (large.steps, large.pool) == (default.steps, 9000) and large.seconds > default.seconds
    assert make_schedule(keep=50).pool is None


def test_training_keeps_min_steps_where_encoding_exceeds_the_budget():
    assert make_schedule(workload=replace(WORKLOAD, labeled=2500), minutes=2).steps >= 50


def test_minutes_and_steps_are_mutually_exclusive():
    with pytest.raises(UserError, match="--minutes sets the number of steps"):
        RunOptions(minutes=5, student_steps=5)


@given(st.floats(1, 30), st.sampled_from([0, 4]))
def test_minutes_drops_seeds_and_folds_before_it_cuts_steps(minutes, folds):
    workload = replace(WORKLOAD, folds=folds)
    schedule, default = (make_schedule(workload=workload, minutes=m) for m in (minutes, None))
    if schedule.steps < default.steps:
        assert schedule.seeds == 1 and schedule.skips_comparisons
        assert default.model_seconds > 0.9 * 60 * minutes
    if default.seconds <= 60 * minutes:
        assert schedule.seeds == default.seeds and not schedule.skips_comparisons


def test_minutes_keeps_requested_seeds_and_folds():
    with_seeds = make_schedule(minutes=3, seeds=3)
    with_folds = make_schedule(workload=replace(WORKLOAD, folds=4), minutes=3, folds=4)
    assert with_seeds.seeds == 3
    assert not (with_seeds.skips_comparisons or with_folds.skips_comparisons)
