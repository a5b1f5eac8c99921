"""`run --fast`. It adds a small network to the heads."""

from dataclasses import replace

import pytest
from helpers import make_settings, write_dataset

import omni_tf
from omni_tf.config import DistillOptions
from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.config.resolution.sizes import build_student_geometry, resolve_recipe_name
from omni_tf.config.settings import BACKBONES
from omni_tf.models.catalog import load_pretrained
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

SMALL_OPTIONS = {"size": "32x48", "steps": 30, "batch_size": 4, "precision": "float32"}


@pytest.fixture
def tiny_resnet(monkeypatch):
    shape = {"depths": (1, 1, 1, 1), "bottleneck": False, "width": 16}
    monkeypatch.setitem(BACKBONES, "resnet18", BACKBONES["resnet18"]._replace(shape=shape))
    monkeypatch.setattr(
        "omni_tf.pipeline.model_training.load_pretrained",
        lambda network, name, directory: (
            name == "resnet18" or load_pretrained(network, name, directory)
        ),
    )


@pytest.mark.usefixtures("tiny_frozen_network", "tiny_resnet")
def test_fast_extends_a_finished_run_with_its_control_and_its_costs(tmp_path, fake_trainer):
    run, options = tmp_path / "run", SMALL_OPTIONS | {"data": write_dataset(tmp_path / "data")}
    fake_trainer.timing = StepTiming(0, 4)
    assert "costs" not in omni_tf.run(run=run, **options)
    metrics = omni_tf.run(run=run, fast=True, **options)
    assert set(metrics["models"]) == {"teacher", "student1", "control1", "fast", "fast-control"}
    assert fake_trainer.names == list(metrics["models"])  # each has trained once

    fast, control = RunDirectory(run).list_finished_models(["fast", "fast-control"])
    assert len(fast.spec.teachers) == 2 and control.matches_spec(fast.spec.control)
    assert fast.spec.settings.steps == 3000  # however slow a step is
    assert fake_trainer.get_trainer("fast").data.pseudo_labeled
    assert not fake_trainer.get_trainer("fast-control").data.pseudo_labeled
    assert ("fast", "fast-control") in [(r["student"], r["rival"]) for r in metrics["comparisons"]]
    costs = metrics["costs"]["fast"]
    assert costs["megabytes"] == fast.file.stat().st_size / 1e6 and costs["milliseconds"] > 0
    assert "ms per image" in (run / "report.html").read_text()


@pytest.mark.usefixtures("tiny_resnet")
def test_the_small_network_learns_from_pseudo_labels(copied_run):
    omni_tf.distill(run=copied_run, recipe="fast", name="fast", **SMALL_OPTIONS)
    model = RunDirectory(copied_run).get_best_model("fast")
    assert model.spec.settings.model == "pyramid" and model.val_score > 0.6


def test_fast_needs_unlabeled_images(tmp_path):
    data = write_dataset(tmp_path / "data", train=6, val=2)
    with pytest.raises(UserError, match="--fast has no effect without unlabeled"):
        omni_tf.run(run=tmp_path / "run", data=data, fast=True)


@pytest.mark.parametrize(
    ("size", "crop", "expected"),
    [((448, 592), None, (320, 416)), ((608, 800), None, (608, 800)), (None, (512, 512), None)],
)
def test_the_small_network_halves_the_default_size_and_keeps_one_for_thin_labels(
    size, crop, expected
):
    teacher = replace(make_settings(), recipe="frozen", size=size, crop=crop)
    assert build_student_geometry(DistillOptions(recipe="fast"), teacher)[:2] == (expected, crop)


def test_the_recipes_learning_rate_applies_to_no_other_network():
    with pytest.raises(UserError, match="--recipe fast requires --model pyramid"):
        DistillOptions(recipe="fast", model="dinov2")
    teacher = replace(make_settings(), recipe="fast")
    assert resolve_recipe_name(DistillOptions(), teacher) == "fast"
    assert resolve_recipe_name(DistillOptions(model="dinov2"), teacher) == "default"
