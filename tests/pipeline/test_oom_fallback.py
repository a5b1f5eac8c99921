"""Halving the batch size of a training that runs out of memory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from fake_gpu import raise_oom_error
from fake_trainer import FakeTrainer
from helpers import FAST_OPTIONS, load_weights

import omni_tf
from omni_tf.config.recipes import RECIPES, TASK_DEFAULTS
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory


@pytest.fixture
def limits(monkeypatch, fake_trainer):
    """Return the largest batch sizes that fit, by role. `attempts` has (batch size, first step)."""
    limits, fit_steps = SimpleNamespace(teacher=99, student=99, attempts=[]), FakeTrainer._fit_steps

    def fit_within_limit(trainer, steps, *args):
        batch_size = trainer.settings.batch_size
        limits.attempts.append((batch_size, steps.start))
        if batch_size > (limits.student if trainer.student else limits.teacher):
            raise_oom_error()
        return fit_steps(trainer, steps, *args)

    def time_within_limit(network, data, settings):
        return raise_oom_error() if settings.batch_size > limits.teacher else fake_trainer.timing

    monkeypatch.setattr(FakeTrainer, "_fit_steps", fit_within_limit)
    monkeypatch.setattr("omni_tf.pipeline.scheduling.measure_step_timing", time_within_limit)
    return limits


def test_run_halves_the_batch_size_and_a_rerun_reuses_those_models(
    limits, data, tmp_path, monkeypatch
):
    thesis = replace(RECIPES["thesis"], teacher_steps=lambda *_: 2)
    monkeypatch.setitem(TASK_DEFAULTS["segmentation"].recipes, "thesis", thesis)
    options = {"run": tmp_path / "run", "data": data, "recipe": "thesis", "width": 4, "views": 2}
    limits.teacher, limits.student = 8, 4
    metrics = omni_tf.run(**options)
    trained = [model.spec.settings for model in RunDirectory(options["run"]).list_finished_models()]
    # At batch_size=16, the teacher has 2 steps, and the student and its control have 6.
    assert [(s.batch_size, s.steps) for s in trained] == [(8, 4), (4, 24), (4, 24)]
    assert metrics["comparisons"]

    limits.teacher, limits.student, limits.attempts = 99, 99, []
    assert omni_tf.run(**options)["models"].keys() == metrics["models"].keys()
    assert limits.attempts == []


def test_a_halved_training_resumes_with_the_halved_batch_size(limits, data, tmp_path):
    options = FAST_OPTIONS | {"data": data, "steps": 52, "batch_size": None}
    explicit, halved = tmp_path / "explicit", tmp_path / "halved"
    omni_tf.train(run=explicit, **options | {"batch_size": 4})

    def reduce_limit_after_checkpoint(event):
        if isinstance(event, omni_tf.events.ValidationCompleted):
            limits.teacher = 2

    limits.teacher, limits.attempts = 4, []
    with pytest.raises(UserError, match="repeat the command"):
        omni_tf.train(run=halved, listener=reduce_limit_after_checkpoint, **options)
    assert limits.attempts == [(8, 0), (4, 0), (4, 50)]
    limits.teacher, limits.attempts = 99, []
    omni_tf.train(run=halved, **options)
    assert limits.attempts == [(4, 50)]
    np.testing.assert_array_equal(load_weights(halved), load_weights(explicit))
    # An explicit batch size is not mistaken for a halved one.
    assert omni_tf.train(run=explicit, **options).parent.name == "teacher2"
