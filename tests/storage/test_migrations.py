"""Run directories and exports that earlier releases wrote, in tests/stored.

Runs on files use `write_dataset`'s default data. Absolute paths are shortened to /data and /run.

- format2.zip: `run` with RUN_OPTIONS and the tiny network.
- format2-dinov2.zip: `train --model dinov2`, with a tiny encoder of depth 1 and 8 filters.
- format3.zip: `run` with FOLD_OPTIONS and a tiny encoder of depth 4, without its checkpoints.
- format3-arrays.zip: `run` with RUN_OPTIONS on `make_array_options()`, without its checkpoints.
- onnx-export.zip: the export of that run, and an image with its predicted labels.
"""

import os
import shutil

import filelock
import numpy as np
import pytest
from helpers import CLASSES, PROJECT, TINY_ENCODER, load_weights, make_scene, read_files

import omni_tf
from omni_tf.config.settings import BACKBONES
from omni_tf.models.catalog import build_network
from omni_tf.models.heads import build_transformer_network
from omni_tf.runtime.file_manifest import BACKUP_DIRECTORY, FileManifest
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.migrations import FORMAT_VERSION, needs_migration

pytestmark = pytest.mark.usefixtures("fake_trainer")

TRAIN_OPTIONS = {"width": 4, "steps": 30, "batch_size": 4, "learning_rate": 0.05, "ema": 0}
TRAIN_OPTIONS |= {"precision": "float32"}
RUN_OPTIONS = TRAIN_OPTIONS | {"views": 2, "drop": 0.2}
FOLD_OPTIONS = {"folds": 2, "minutes": 0.5, "size": "32x48", "batch_size": 4}
FOLD_OPTIONS |= {"precision": "float32"}
RECORD_NAMES = ("run.json", "config.json", "schedules.json", ".flags.json")


def unpack_fixture(name, directory):
    shutil.unpack_archive(PROJECT / f"tests/stored/{name}.zip", directory)
    return directory


def make_array_options():
    seeds = [*range(8), *range(25, 25 + 3)]  # no unlabeled image resembles a val image
    images, masks = map(list, zip(*map(make_scene, seeds), strict=True))
    labeled = {"images": images[:6], "masks": masks[:6], "classes": CLASSES}
    return labeled | {"val_images": images[6:8], "val_masks": masks[6:8], "unlabeled": images[8:]}


def read_tree(directory):
    """Return the content of all files and the targets of all links, except the scratch files."""
    return {
        path.relative_to(directory): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in directory.rglob("*")
        if (path.is_symlink() or path.is_file()) and not path.name.startswith((".lock", ".draft-"))
    }


def read_networks(run):
    return {path: path.read_bytes() for path in run.rglob("model.keras")}


def assert_same_scores(metrics, expected):
    assert metrics["split"] == expected["split"]
    for name, scores in expected["models"].items():
        assert metrics["models"][name]["miou"] == pytest.approx(scores["miou"], abs=1e-3)


@pytest.fixture
def run(tmp_path):
    return unpack_fixture("format2", tmp_path / "run")


@pytest.mark.usefixtures("tiny_encoder")
@pytest.mark.parametrize("name", ["format2", "format3", "format3-arrays"])
def test_repeating_a_released_command_trains_nothing_and_scores_the_same(
    name, data, tmp_path, fake_trainer, capsys
):
    run = unpack_fixture(name, tmp_path / "run")
    expected, networks = read_json(run / "metrics.json"), read_networks(run)
    schedules = RunDirectory(run).read_schedules()
    options = {
        "format2": RUN_OPTIONS | {"data": data},
        "format3": FOLD_OPTIONS | {"data": data},
        "format3-arrays": RUN_OPTIONS | make_array_options(),
    }
    metrics = omni_tf.run(run=run, **options[name])

    assert fake_trainer.names == [] and read_networks(run) == networks
    assert capsys.readouterr().out.count("already trained") == len(networks)
    assert name == "format2" or RunDirectory(run).read_schedules() == schedules
    assert_same_scores(metrics, expected)
    assert read_json(run / "metrics.json")["models"] == metrics["models"]


@pytest.mark.parametrize("name", ["format2", "format2-dinov2", "format3", "format3-arrays"])
def test_opening_a_run_converts_its_records_and_keeps_all_other_files(name, tmp_path):
    run = unpack_fixture(name, tmp_path / "run")
    before = read_files(run)
    models = RunDirectory(run).list_finished_models()

    records = [path for path in run.rglob("*.json") if path.name in RECORD_NAMES]
    assert {read_json(path)["format"] for path in records} == {FORMAT_VERSION}
    for path, content in before.items():
        assert path.name in RECORD_NAMES or (run / path).read_bytes() == content
    for model in models:
        assert read_json(model.path / "history.json") == model.read_history()
        manifest = FileManifest(model.path)
        assert not any(map(manifest.is_user_file, manifest.paths))
        assert not model.spec.student or model.pseudo_labels.parent == run / "pseudo_labels"


@pytest.mark.parametrize("name", ["format2", "format3"])
def test_a_migration_that_is_interrupted_at_any_rename_is_completed(name, tmp_path):
    expected = read_tree(RunDirectory(unpack_fixture(name, tmp_path / "expected")).path)
    run, snapshots = unpack_fixture(name, tmp_path / "run"), []

    def wrap_with_snapshot(function):
        def call_function(*args):
            snapshots.append(shutil.copytree(run, tmp_path / str(len(snapshots)), symlinks=True))
            return function(*args)

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        for function in "rename", "replace":
            patch.setattr(os, function, wrap_with_snapshot(getattr(os, function)))
        RunDirectory(run)
    assert len(snapshots) > 5
    for snapshot in snapshots:
        assert read_tree(RunDirectory(snapshot).path) == expected


@pytest.mark.parametrize("cause", ["read-only", "locked"])
def test_a_run_that_cannot_be_migrated_still_predicts(run, cause, monkeypatch):
    def deny_access(*args, **kwargs):
        raise PermissionError

    before, (image, mask) = read_tree(run), make_scene(99)
    with filelock.FileLock(run / (".lock" if cause == "locked" else "../.lock")):
        if cause == "read-only":  # file modes do not restrict root
            monkeypatch.setattr(filelock.FileLock, "acquire", deny_access)
        assert (omni_tf.load(run=run)(image) == mask).mean() > 0.99
    assert read_tree(run) == before and needs_migration(run)


def test_the_ranking_is_converted_and_a_reshaped_history_is_reported(run):
    (run / "to_label.csv").write_text("rank,name,uncertainty,distance\n1,a.png,0.5,2\n")
    (run / "teacher/history.csv").write_text("step;loss\n30;0,1\n")
    migrated = RunDirectory(run)
    assert not needs_migration(run)
    expected = {"rank": 1, "name": "a.png", "uncertainty": 0.5, "distance": 2}
    assert migrated.read_suggestions() == [expected | {"preview": b""}]
    with pytest.raises(UserError, match=r"history\.csv is damaged.*commas"):
        migrated.get_best_model()


def test_an_edited_spec_is_not_overwritten(tmp_path):
    path = unpack_fixture("format3-arrays", tmp_path) / "teacher/config.json"
    path.write_text(edited := path.read_text().replace('"role"', '"note": "mine", "role"'))
    assert RunDirectory(tmp_path).get_best_model("teacher").spec.role == "teacher"
    assert path.read_text() == edited


def test_files_without_a_manifest_entry_are_backed_up_once(run, data):
    names = "report.html", "student1/confidence.png", "student1/pseudo_labels/unlabeled/11.png.png"
    for name in *names, "student1/pseudo_labels/notes.txt":
        (run / name).write_text(f"my {name}")
    for _ in range(2):
        omni_tf.evaluate(run=run, data=data, models=["teacher"])
    assert [path.name for path in run.glob("*.html")] == ["report.html"]
    assert not list((run / BACKUP_DIRECTORY).rglob("*-2.*"))

    omni_tf.train(run=run, data=data, overwrite=True, labeled=2, **TRAIN_OPTIONS)
    backups = read_files(run / BACKUP_DIRECTORY).values()
    assert all(f"my {name}".encode() in backups for name in names)
    assert [path.name for path in read_files(run / "pseudo_labels")] == ["notes.txt"]


def test_a_pending_replacement_is_migrated_and_resumed(run, data, fake_trainer):
    replacement = run / ".replacement"
    shutil.copytree(run / "teacher", replacement / "teacher")
    shutil.copy(run / "run.json", replacement)
    (replacement / "teacher/.fresh").touch()
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record.replace('"stone"', '"rock"'))

    omni_tf.train(run=run, data=data, overwrite=True, **TRAIN_OPTIONS)
    assert fake_trainer.names == [] and not replacement.exists()
    assert [model.name for model in RunDirectory(run).list_models()] == ["teacher"]
    assert RunDirectory(run).read_data_record()["classes"] == CLASSES


def test_a_student_of_format_2_resumes_with_its_stored_labels(run, data, monkeypatch):
    from omni_tf.training.trainer import Trainer

    expected = load_weights(run, "student1")
    (run / "student1/model.keras").unlink()
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    monkeypatch.setattr("omni_tf.tasks.segmentation.store.MaskStore.write_label", None)
    omni_tf.run(run=run, data=data, **RUN_OPTIONS)
    np.testing.assert_array_equal(load_weights(run, "student1"), expected)


def test_a_dinov2_of_format_2_scores_the_same_and_initializes_a_student(
    data, tmp_path, monkeypatch, fake_trainer
):
    run = unpack_fixture("format2-dinov2", tmp_path / "run")
    encoder = TINY_ENCODER._replace(shape={"width": 8, "heads": 2, "depth": 1})
    monkeypatch.setitem(BACKBONES, "small", encoder)
    monkeypatch.setattr("omni_tf.training.networks.build_network", build_network)
    monkeypatch.setattr(build_transformer_network, "__defaults__", ("light", 8))
    expected = read_json(run / "metrics.json")
    omni_tf.distill(run=run, data=data, steps=2, views=1, control=False)
    assert_same_scores(omni_tf.evaluate(run=run, models=["teacher"]), expected)
    initial_weights = fake_trainer.get_trainer("student1").initial_weights
    flattened = np.concatenate([weight.ravel() for weight in initial_weights])
    np.testing.assert_array_equal(flattened, load_weights(run))


def test_a_released_onnx_export_predicts_the_same(tmp_path):
    directory = unpack_fixture("onnx-export", tmp_path)
    model = omni_tf.load(directory / "model.onnx")
    assert list(model.names) == read_json(directory / "model.onnx.json")["classes"] == CLASSES
    with np.load(directory / "expected.npz") as expected:
        np.testing.assert_array_equal(model(expected["image"]), expected["labels"])
