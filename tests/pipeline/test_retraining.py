"""`run` after labels change, and options that must reach the model that ships."""

import shutil
import zipfile

import keras
import numpy as np
import pytest
from api_helpers import CUSTOM_OPTIONS, IMAGES, MASKS, build_custom_model
from dataset_helpers import redraw_as_polygons
from helpers import FAST_OPTIONS, load_weights, make_scene, save_image, write_dataset
from keras import ops
from PIL import Image

import omni_tf
from omni_tf.models import feature_extraction
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("fake_trainer")

ONE_STEP = FAST_OPTIONS | {"steps": 1, "views": 1, "precision": "float32"}


def get_digests(run_directory):
    return {
        model.name: model.digest for model in RunDirectory(run_directory).list_finished_models()
    }


def update_mask(path):
    mask = np.array(Image.open(path))
    mask[:8] = (mask[:8] + 1) % 3
    save_image(path, mask)


class InterruptCallback(keras.callbacks.Callback):
    """Raises at the start of the second model's training."""

    model_count = 0

    def on_train_begin(self, logs=None):
        self.model_count += 1
        if self.model_count == 2:
            raise KeyboardInterrupt


def test_corrected_masks_retrain_the_same_models_on_the_same_split(tmp_path, capsys):
    data, run = write_dataset(tmp_path / "data", top=10, unlabeled=3), tmp_path / "run"
    omni_tf.run(run=run, data=data, **ONE_STEP)
    omni_tf.train(run=run, name="wide", **FAST_OPTIONS | {"steps": 1, "width": 5})
    record, previous = RunDirectory(run).read_data_record(), get_digests(run)

    for path in data.glob("*s/*.png"):  # the same pixels in other bytes
        save_image(path, np.array(Image.open(path)), compress_level=0)
    omni_tf.run(run=run, **ONE_STEP)
    assert get_digests(run) == previous

    update_mask(data / next(iter(record["train"])).replace("images", "masks"))
    write_dataset(data, first_seed=50, top=1)
    with pytest.raises(KeyboardInterrupt):
        omni_tf.run(run=run, callbacks=[InterruptCallback()], **ONE_STEP)
    assert get_digests(run) == previous and (run / "report.html").exists()

    capsys.readouterr()
    metrics = omni_tf.run(run=run)  # with the previous flags
    assert "teacher   is already trained" in capsys.readouterr().out
    assert list(metrics["models"]) == ["teacher", "student1", "control1"]
    assert not set(get_digests(run).values()) & set(previous.values())
    assert RunDirectory(run).get_best_model().spec.settings.width == 4
    assert "label_changes" not in metrics
    assert RunDirectory(run).read_data_record()["val"].keys() == record["val"].keys()
    assert len(RunDirectory(run).read_data_record()["train"]) == len(record["train"]) + 1
    assert get_digests(run / "previous") == {"wide": previous["wide"]}
    assert (run / "student1/pseudo_labels/unlabeled/10.png.png").exists()


@pytest.mark.usefixtures("tiny_frozen_network")
def test_retraining_keeps_the_folds_and_encodes_nothing(tmp_path, monkeypatch):
    data, run = write_dataset(tmp_path / "data", top=6), tmp_path / "run"
    options = {"run": run, "data": data, "steps": 1, "size": "32x48", "ema": 0, "batch_size": 4}
    omni_tf.run(folds=2, **options)
    folds, previous = RunDirectory(run).read_data_record()["folds"], load_weights(run)
    for path in data.glob("masks/*"):
        update_mask(path)
    monkeypatch.setattr(feature_extraction, "_encoder_cache", {})
    monkeypatch.setattr(
        feature_extraction, "_compile_encoder", lambda *_: pytest.fail("The encoder runs again.")
    )
    assert omni_tf.run(folds=2, **options)["split"] == "cross-validation"
    assert RunDirectory(run).read_data_record()["folds"] == folds
    assert len(list(run.glob(".folds/*"))) == 2
    assert not np.array_equal(load_weights(run), previous)


def test_evaluate_reports_changed_val_masks_and_chooses_by_them(data, tmp_path):
    run = tmp_path / "run"
    omni_tf.train(run=run, data=data, **FAST_OPTIONS | {"steps": 1})
    original = RunDirectory(run).get_best_model().val_score
    shutil.copytree(data / "val", tmp_path / "backup")
    update_mask(data / "val/masks/6.png")
    (data / "val/masks/7.png").unlink()
    metrics = omni_tf.evaluate(run=run, split="val")
    assert metrics["label_changes"] == [
        "val images: 1 removed (val/images/7.png)",
        "val images: 1 edited (val/images/6.png)",
    ]
    assert "1 edited (val/images/6.png)" in (run / "report.html").read_text()
    score = RunDirectory(run).get_best_model().val_score
    assert score == pytest.approx(metrics["models"]["teacher"]["miou"]) and score != original

    shutil.copytree(tmp_path / "backup", data / "val", dirs_exist_ok=True)
    assert "label_changes" not in omni_tf.evaluate(run=run)
    assert RunDirectory(run).get_best_model().val_score == pytest.approx(original)


def test_loss_flags_reach_every_model_and_overwrite_follows_fast(data, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_tf.pipeline.model_training.load_pretrained", lambda *_: None)
    options = ONE_STEP | {"run": tmp_path / "run", "data": data, "student_steps": 1}
    omni_tf.run(alpha=0.8, beta=0.2, rotation=5, fast=True, control=False, **options)
    settings = {
        model.name: model.spec.settings for model in RunDirectory(options["run"]).list_models()
    }
    assert list(settings) == ["teacher", "student1", "fast"]
    assert {(s.alpha, s.beta, s.rotation) for s in settings.values()} == {(0.8, 0.2, 5)}

    omni_tf.run(overwrite=True, recipe="thesis", alpha=0.8, beta=0.2, select="none", **options)
    alphas = {
        model.name: model.spec.settings.alpha
        for model in RunDirectory(options["run"]).list_models()
    }
    assert alphas == {"teacher": 0.8, "student1": 1, "control1": 1}
    assert list(get_digests(options["run"] / "previous")) == ["fast"]


def test_a_custom_loss_is_never_replaced_silently(data, tmp_path, monkeypatch, fake_trainer):
    def compute_error(targets, probabilities):
        return ops.abs(targets - probabilities)

    monkeypatch.setattr("omni_tf.pipeline.model_training.load_pretrained", lambda *_: None)
    run = tmp_path / "run"
    options = ONE_STEP | {"student_steps": 1, "control": False, "data": data}
    omni_tf.run(run=run, loss=compute_error, fast=True, **options)
    assert all(
        m.spec.settings.loss.startswith("compute_error") for m in RunDirectory(run).list_models()
    )
    assert [trainer.loss for trainer in fake_trainer.trainers] == [compute_error] * 3
    with pytest.raises(UserError, match="custom loss compute_error"):
        omni_tf.distill(run=run)
    with pytest.raises(UserError, match="custom loss compute_error"):
        omni_tf.run(run=tmp_path / "next", from_run=run, **options)


def test_other_initial_weights_train_another_model(data, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_tf.pipeline.custom_components._check_network", lambda *_: None)
    options = CUSTOM_OPTIONS | {"run": tmp_path, "data": data, "steps": 1}
    model = build_custom_model()
    first = omni_tf.train(model=model, **options)
    assert omni_tf.train(model=build_custom_model(), **options) == first
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert omni_tf.train(model=model, **options).parent.name == "teacher2"
    assert np.median(load_weights(tmp_path, "teacher2") - load_weights(tmp_path)) > 0.5


def test_a_run_on_arrays_can_be_moved(tmp_path):
    arrays = {"images": IMAGES[:6], "masks": MASKS[:6]}
    options = FAST_OPTIONS | {"steps": 1}
    omni_tf.train(run=tmp_path / "old", unlabeled=IMAGES[6:], **arrays, **options)
    run = (tmp_path / "old").rename(tmp_path / "new")
    omni_tf.distill(run=run, steps=1, views=1)
    assert list(omni_tf.evaluate(run=run)["models"]) == ["teacher", "student1"]
    assert RunDirectory(run).read_data_record()["sample"]["image"].startswith(str(run))

    report = omni_tf.check(run=tmp_path / "empty", unlabeled=IMAGES[:0], val_images=[], **arrays)
    assert report["unlabeled"] == 0
    with pytest.raises(UserError, match="empty"):
        omni_tf.check(run=tmp_path / "empty", images=IMAGES[:0], masks=MASKS[:0])


def test_the_verdict_comes_from_val_when_test_is_too_small(tmp_path):
    data = write_dataset(tmp_path / "data", train=3, val=10, test=3, unlabeled=2)
    metrics = omni_tf.run(run=tmp_path / "run", data=data, seeds=2, **ONE_STEP)
    assert (metrics["split"], metrics["images"]) == ("test", 3)
    row = metrics["comparisons"][1]
    assert (row["split"], row["images"], row["seeds"]) == ("val", 10, 2)
    assert row["interval"] and row["verdict"] != "cannot tell"
    assert "on 10 val images" in (tmp_path / "run/report.html").read_text()


def test_levels_and_size_are_measured_without_val(tmp_path):
    data = write_dataset(tmp_path / "data", top=5)
    for path in data.glob("images/*"):
        save_image(path, make_scene(int(path.stem))[0][..., 0].astype(np.uint16) * 10)
    options = FAST_OPTIONS | {"steps": 1, "data": data}
    omni_tf.train(run=tmp_path / "first", **options)
    (name,) = RunDirectory(tmp_path / "first").read_data_record()["val"]
    save_image(data / name, np.array(Image.open(data / name)) * 20)
    omni_tf.train(run=tmp_path / "second", **options)
    first, second = (RunDirectory(tmp_path / run).read_data_record() for run in ("first", "second"))
    assert list(second["val"]) == [name] and second["levels"] == first["levels"]

    data = write_dataset(tmp_path / "sizes", top=2)
    omni_tf.train(run=tmp_path / "third", **options | {"data": data})
    (name,) = RunDirectory(tmp_path / "third").read_data_record()["val"]
    for directory, pixels in zip(("images", "masks"), make_scene(7, (16, 16)), strict=True):
        save_image(data / name.replace("images", directory), pixels)
    omni_tf.train(run=tmp_path / "fourth", **options | {"data": data})
    assert RunDirectory(tmp_path / "fourth").get_best_model().spec.settings.size == (32, 48)


def test_an_unmodified_suggestion_never_becomes_ground_truth(copied_run, tmp_path, monkeypatch):
    archive = omni_tf.suggest(run=copied_run, count=2)
    with zipfile.ZipFile(archive) as file:
        file.extractall(export := tmp_path / "export")
    for path in export.glob("SegmentationClass/*"):
        image = Image.open(path)
        image.paste(Image.fromarray(redraw_as_polygons(np.array(image))).convert("P"))
        image.save(path)
    archive.unlink()
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "empty cache"))
    options = {"data": [*RunDirectory(copied_run).read_data_record()["sources"], export]}
    omni_tf.train(run=tmp_path / "next", **options, **FAST_OPTIONS | {"steps": 1})
    assert len(RunDirectory(tmp_path / "next").read_data_record()["train"]) == 6

    shutil.rmtree(copied_run)
    assert omni_tf.check(run=tmp_path / "next")["used"]["train"] == 6
    with pytest.raises(UserError, match="Cannot tell whether the masks"):
        omni_tf.check(run=tmp_path / "other", **options)
