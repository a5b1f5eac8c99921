"""Which options of `run` and `distill` reach which stage of the `PipelineConfig`."""

import pytest
from config_helpers import H100, resolve_teacher

from omni_tf.config import DistillOptions, RunOptions
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.pipeline import (
    resolve_distill_config,
    resolve_fine_tuning_stage,
    resolve_run_config,
)
from omni_tf.config.resolution.schedule import Schedule
from omni_tf.config.resolution.sizes import build_teacher_geometry
from omni_tf.runtime.messages import UserError

CONTEXT = TrainingContext("segmentation", 46, H100)


def resolve_run(has_unlabeled=True, schedule=None, **values):
    options = RunOptions(**values)
    geometry = build_teacher_geometry(options, "segmentation", [(256, 512)])
    return resolve_run_config(options, geometry, CONTEXT, has_unlabeled, schedule)


def resolve_all_settings(**values):
    """Return the settings of a frozen run's teacher, student, fine-tuning and fast stages."""
    values |= {"frozen": True, "fast": True}
    config = resolve_run(**values)
    fine_tuning = resolve_fine_tuning_stage(RunOptions(**values), CONTEXT, config)
    stages = config.teacher, *config.students, fine_tuning, config.fast
    return [stage.settings for stage in stages]


@pytest.mark.parametrize(
    "values",
    [
        {"alpha": 0.2, "beta": 0.9},
        {"tversky": "pooled", "cross_entropy": 0.1},
        {"zoom": (0.9, 1.1), "flip": False, "rotation": 20, "jitter": (1, 1), "mix_labeled": "cut"},
        {"precision": "mixed_float16", "seed": 7},
    ],
    ids=["alpha-beta", "loss", "augmentation", "precision-seed"],
)
def test_options_that_reach_every_stage(values):
    for settings in resolve_all_settings(**values):
        assert {name: getattr(settings, name) for name in values} == values


def test_a_custom_loss_reaches_every_stage():
    def compute_error(targets, probabilities):
        return abs(targets - probabilities)

    (loss_id,) = {settings.loss for settings in resolve_all_settings(loss=compute_error)}
    assert loss_id.startswith("compute_error")
    assert resolve_run(loss=compute_error).hooks.loss is compute_error


def test_the_batch_size_and_learning_rate_reach_every_stage_but_fast():
    *others, fast = resolve_all_settings(batch_size=6, learning_rate=0.5)
    assert {(settings.batch_size, settings.learning_rate) for settings in others} == {(6, 0.5)}
    assert fast == resolve_all_settings()[-1]


@pytest.mark.parametrize(("recipe", "expected"), [("thesis", (1, 1)), ("default", (0.2, 0.9))])
def test_only_the_thesis_students_keep_their_recipes_alpha_and_beta(recipe, expected):
    config = resolve_run(recipe=recipe, alpha=0.2, beta=0.9, rounds=2, fast=True)
    weights = [(stage.settings.alpha, stage.settings.beta) for stage in config.stages]
    assert weights == [(0.2, 0.9), expected, expected, (0.2, 0.9)]


def test_student_options_reach_every_round_but_not_fast():
    config = resolve_run(rounds=2, mix="cut", keep=10, student_steps=7, fast=True)
    actual = [(stage.student.mix, stage.keep, stage.settings.steps) for stage in config.students]
    assert actual == [("cut", 10, 7)] * 2
    assert config.fast == resolve_run(fast=True).fast
    assert (config.fast.name, config.fast.settings.model) == ("fast", "pyramid")


def test_the_students_steps_scale_with_the_scheduled_teacher():
    config = resolve_run(frozen=True, schedule=Schedule(steps=100, pool=None, seconds=0, seeds=2))
    assert [stage.settings.steps for stage in config.stages] == [100, 500]
    assert config.seed_count == 2


def test_without_unlabeled_images_only_the_teacher_trains_and_is_fine_tuned():
    config = resolve_run(has_unlabeled=False, frozen=True)
    assert config.stages == [config.teacher]
    stage = resolve_fine_tuning_stage(RunOptions(frozen=True), CONTEXT, config)
    assert (stage.student, stage.from_teacher, stage.settings.frozen) == (None, True, False)
    with pytest.raises(UserError, match="--mix has no effect without unlabeled images"):
        resolve_run(has_unlabeled=False, mix="cut")


def test_the_later_rounds_of_a_named_student_are_numbered():
    options = DistillOptions(name="small", rounds=3)
    config = resolve_distill_config(options, CONTEXT, resolve_teacher(), first_round=1)
    assert [stage.name for stage in config.stages] == ["small", "small-2", "small-3"]
