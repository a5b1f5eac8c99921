"""`run` has a fixed plan, and delivers its model and report before any comparison."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import FAST_OPTIONS, load_split, make_settings, save_image, write_dataset
from PIL import Image
from report_helpers import ReportPage

import omni_tf
from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.runtime import events
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import read_json
from omni_tf.storage import RunDirectory, select_best_model
from omni_tf.tasks.catalog import build_codec
from omni_tf.training.augmented_copies import iter_augmented_samples

pytestmark = pytest.mark.usefixtures("fake_trainer")

OPTIONS = FAST_OPTIONS | {"steps": 1, "views": 1, "precision": "float32"}


def run_until_first_report(**options):
    def interrupt_when_ready(event):
        if isinstance(event, events.RunReady) and event.has_report:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        omni_tf.run(listener=interrupt_when_ready, **options)
    return read_json(options["run"] / "metrics.json")


def test_an_interruption_after_the_first_report_leaves_a_complete_run(data, tmp_path, fake_trainer):
    options = OPTIONS | {"run": tmp_path / "run", "data": data, "seeds": 2}
    metrics = run_until_first_report(**options)
    assert list(metrics["models"]) == fake_trainer.names == ["teacher", "student1"]
    assert ReportPage(tmp_path / "run").texts[0].startswith(f"Use {metrics['best_on_val']}, ")
    assert len(omni_tf.predict(data / "unlabeled", tmp_path / "out", run=tmp_path / "run")) == 5

    assert len(omni_tf.run(**options)["models"]) == 5
    assert fake_trainer.names[2:] == ["control1", "student1-seed2", "control1-seed2"]


def test_before_its_folds_a_run_ships_the_student_and_qualifies_its_score(tmp_path):
    data, run = write_dataset(tmp_path / "data", top=10, unlabeled=3), tmp_path / "run"
    metrics = run_until_first_report(run=run, data=data, folds=2, **OPTIONS)
    assert (metrics["split"], metrics["chosen_by"]) == ("train", None)
    assert metrics["best_on_val"] == RunDirectory(run).get_best_model().name == "student1"
    assert "overstate" in " ".join(ReportPage(run).texts)
    assert omni_tf.evaluate(run=run)["split"] == "train"

    omni_tf.distill(run=run, steps=3, views=1, name="other")
    omni_tf.train(run=run, **FAST_OPTIONS | {"steps": 3, "name": "longer"})
    assert RunDirectory(run).get_best_model().spec.role == "student"

    metrics = omni_tf.run(run=run, folds=2, **OPTIONS | {"steps": 2})
    assert metrics["split"] == metrics["chosen_by"] == "cross-validation"
    assert list(metrics["models"]) == ["teacher2", "student2", "control2"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_retraining_publishes_the_student_before_its_control(
    overwrite, data, tmp_path, fake_trainer
):
    options = OPTIONS | {"run": tmp_path / "run", "data": data}
    omni_tf.run(**options)
    if not overwrite:
        path = data / "train/masks/0.png"
        save_image(path, np.roll(Image.open(path), 5, 1))
    fake_trainer.trainers.clear()
    metrics = run_until_first_report(overwrite=overwrite, **options)
    assert list(metrics["models"]) == ["teacher", "student1"] and "label_changes" not in metrics
    omni_tf.run(run=options["run"])  # with the previous flags
    assert fake_trainer.names == ["teacher", "student1", "control1"]
    assert not (tmp_path / "run/previous").exists()


@pytest.mark.usefixtures("tiny_frozen_network")
def test_the_kind_of_device_decides_the_plan_and_a_run_keeps_it(
    tmp_path, fake_trainer, monkeypatch
):
    data = write_dataset(tmp_path / "data", (192, 192), train=2, val=1, unlabeled=1)
    monkeypatch.setattr("omni_tf.pipeline.run.evaluate_run", lambda *_: {})
    monkeypatch.setattr("omni_tf.pipeline.run.write_suggestions", lambda *_: None)
    monkeypatch.setattr("omni_tf.pipeline.model_training._score_model", lambda *_: None)

    def get_student_plan(name, precision, seconds):
        monkeypatch.setattr(Device, "precision", precision)
        fake_trainer.timing = StepTiming(seconds, seconds, seconds)
        omni_tf.run(run=tmp_path / name, data=data, control=False)
        settings = RunDirectory(tmp_path / name).get_best_model("student1").spec.settings
        return settings.size, settings.steps, settings.augmented_copies

    assert get_student_plan("slow", "float32", 99) == ((384, 384), 800, 64)
    assert get_student_plan("full", "mixed_bfloat16", 99) == ((512, 512), 2000, 160)
    monkeypatch.setattr("omni_tf.config.resolution.sizes.MIN_SCENE_CLASSES", 3)
    assert get_student_plan("scenes", "float32", 99) == ((448, 448), 1000, 64)
    get_student_plan("full", "float32", 1e-3)
    assert fake_trainer.names == ["teacher", "student1"] * 3


@pytest.mark.usefixtures("tiny_frozen_network")
def test_a_short_time_budget_skips_the_folds(tmp_path, fake_trainer):
    data = write_dataset(tmp_path / "data", top=12, unlabeled=3)
    fake_trainer.timing = StepTiming(0, 0.1, 0.1)
    metrics = omni_tf.run(run=tmp_path / "run", data=data, minutes=4, size="32x48")
    assert RunDirectory(tmp_path / "run").list_folds() and metrics["chosen_by"] is None
    assert fake_trainer.names == ["teacher", "student1"]
    assert fake_trainer.get_trainer("student1").settings.steps >= 800


def test_folds_and_seeds_share_the_augmented_copies(data):
    split = load_split(data)

    def get_copies(labeled, **changes):
        settings = replace(make_settings(frozen=True, plan="full"), **changes)
        samples = iter_augmented_samples(labeled, build_codec(split.dataset.classes, settings))
        return {sample.read_pixels().tobytes() for sample in samples}

    copies, fold_copies = (
        get_copies(split.labeled, steps=60),
        get_copies(split.labeled[2:], steps=40, seed=9),
    )
    assert (len(copies), len(fold_copies)) == (12, 8) and fold_copies < copies


@pytest.mark.parametrize(
    ("plan", "student_score", "expected"),
    [("light", 795, "student1"), ("light", 785, "control1"), ("basic", 795, "control1")],
)
def test_a_tie_among_heads_goes_to_the_student(copied_run, plan, student_score, expected):
    scores = {"teacher": 700, "student1": student_score, "control1": 800}
    models = RunDirectory(copied_run).list_finished_models(list(scores))
    for model in models:
        model.write_score(0, np.array([[scores[model.name]], [1000]]))
        settings = replace(model.spec.settings, frozen=True, plan=plan)
        vars(model)["spec"] = replace(model.spec, settings=settings)
    assert select_best_model(models).name == expected
