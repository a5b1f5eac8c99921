"""Commands delete and replace only what they wrote, also when interrupted or after damage."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_OPTIONS, load_weights, make_scene, read_files, save_image
from PIL import Image

import omni_tf
from omni_tf.config import TrainOptions
from omni_tf.runtime.file_manifest import BACKUP_DIRECTORY, MANIFEST_NAME
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("fake_trainer")
ONE_STEP = FAST_OPTIONS | {"steps": 1}


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"my {name}")
    return {Path(name): f"my {name}".encode() for name in names}


def test_replacing_a_run_keeps_the_users_files(copied_run):
    label = next(copied_run.glob("pseudo_labels/*/*/19.png.png"))
    label.write_bytes(b"my correction")
    user_files = write_user_files(
        copied_run, "figures/x.svg", "report.html", "teacher/notes.txt", "student1/a.onnx"
    )
    write_user_files(copied_run, "control1/history.csv")
    omni_tf.train(run=copied_run, overwrite=True, labeled=2, **ONE_STEP)

    remaining = read_files(copied_run)
    assert user_files.items() <= remaining.items()
    assert remaining[Path("control1/history-edited.csv")] == b"my control1/history.csv"
    assert [v for k, v in remaining.items() if k.parts[0] == "pseudo_labels"] == [b"my correction"]
    results = "metrics.json", "to_label.zip", "figures/curves.png"
    assert remaining.keys().isdisjoint(map(Path, results))
    assert [path.name for path in remaining if path.parts[0] == "student1"] == ["a.onnx"]

    omni_tf.distill(run=copied_run, steps=1, views=1)  # into the directory that holds a.onnx
    omni_tf.evaluate(run=copied_run)
    omni_tf.evaluate(run=copied_run)
    models = RunDirectory(copied_run).list_finished_models()
    assert [model.name for model in models] == ["teacher", "student1"]
    assert user_files.items() <= read_files(copied_run).items()
    assert {path.name for path in copied_run.glob("*.html")} == {"report.html", "report-2.html"}


def test_replacing_one_model_keeps_the_users_files(copied_run):
    user_files = write_user_files(copied_run, "teacher/samples/best.jpg")
    before = load_weights(copied_run)
    omni_tf.train(run=copied_run, overwrite=True, **ONE_STEP)
    assert user_files.items() <= read_files(copied_run).items()
    assert not np.array_equal(load_weights(copied_run), before)


def test_a_copy_without_links_keeps_a_corrected_pseudo_label(copied_run):
    (copied_run / "student1/pseudo_labels/unlabeled/19.png.png").write_bytes(b"my correction")
    omni_tf.train(run=copied_run, overwrite=True, labeled=2, **ONE_STEP)
    assert list(read_files(copied_run / "pseudo_labels").values()) == [b"my correction"]
    assert not (copied_run / "student1").exists()


@pytest.mark.parametrize("kwargs", [{}, {"labeled": 2}])
def test_an_interruption_at_any_point_of_a_replacement_leaves_complete_models(
    copied_run, tmp_path, kwargs
):
    write_user_files(copied_run, "teacher/notes.txt")
    snapshots, is_copying = [], False

    def wrap_with_snapshot(function):
        def call_function(path, *args, **options):
            nonlocal is_copying
            has_trained = snapshots or any(copied_run.glob(".replacement*/**/model.keras"))
            if has_trained and not is_copying:
                is_copying = True
                snapshots.append(tmp_path / f"state{len(snapshots)}")
                shutil.copytree(copied_run, snapshots[-1], symlinks=True)
                is_copying = False
            return function(path, *args, **options)

        return call_function

    old = {model.name: model.digest for model in RunDirectory(copied_run).list_finished_models()}
    with pytest.MonkeyPatch.context() as patch:
        for name in "rename", "replace", "unlink":
            patch.setattr(f"os.{name}", wrap_with_snapshot(getattr(os, name)))
        omni_tf.train(run=copied_run, overwrite=True, **ONE_STEP | kwargs)
    new = {model.name: model.digest for model in RunDirectory(copied_run).list_finished_models()}

    outcomes = set()
    for snapshot in snapshots:
        models = RunDirectory(snapshot).list_finished_models()
        found = {model.name: model.digest for model in models}
        assert found in (old, new)
        labeled_count = 2 if kwargs and found == new else 6
        assert len(RunDirectory(snapshot).read_data_record()["train"]) == labeled_count
        assert all(model.read_history() and model.thumbnails_path.exists() for model in models)
        assert (snapshot / "teacher/notes.txt").exists()
        outcomes.add(found == new)
    assert outcomes == {False, True}


def test_a_second_predict_keeps_a_corrected_mask(finished_run, tmp_path, capsys):
    images = [save_image(tmp_path / f"in/{n}.png", make_scene(n)[0]) for n in range(2)]
    kwargs = {"run": finished_run, "out": tmp_path / "out"}
    first = omni_tf.predict([tmp_path / "in"], overlays=True, **kwargs)
    Image.new("P", (48, 32)).save(first[images[0]])
    corrected, other = (first[image].read_bytes() for image in images)
    (tmp_path / "out/1_overlay.jpg").write_bytes(b"my arrows")
    save_image(images[1], make_scene(5)[0])

    assert omni_tf.predict([tmp_path / "in"], **kwargs) == first
    assert first[images[0]].read_bytes() == corrected and first[images[1]].read_bytes() != other
    assert (tmp_path / "out/1_overlay.jpg").read_bytes() == b"my arrows"
    assert "You have changed" in capsys.readouterr().out

    (tmp_path / "out" / MANIFEST_NAME).unlink()  # as in an output directory of an earlier release
    omni_tf.predict([tmp_path / "in"], **kwargs)
    assert (tmp_path / "out" / BACKUP_DIRECTORY / "0.png").read_bytes() == corrected


def test_export_does_not_replace_a_directory_with_the_users_files(finished_run, tmp_path):
    user_files = write_user_files(tmp_path / "out", "saved_model.pb", "README.md")
    with pytest.raises(UserError, match="other files"):
        omni_tf.export(run=finished_run, out=tmp_path / "out", overwrite=True)
    assert read_files(tmp_path / "out") == user_files


def test_long_names_get_all_their_outputs(finished_run, tmp_path):
    stems = ["a" * 245 + "1", "a" * 245 + "2", "é" * 125]
    for index, stem in enumerate(stems):
        save_image(tmp_path / f"in/{stem}.png", make_scene(index)[0])
    for _ in range(2):
        kwargs = {"out": tmp_path / "out", "overlays": True, "confidence": True}
        written = omni_tf.predict([tmp_path / "in"], run=finished_run, **kwargs)
        assert sorted(path.stem for path in written.values()) == stems
        assert len(read_files(tmp_path / "out")) == 3 * 3 + 2  # with the manifest and the areas


def test_a_long_name_gets_a_pseudo_label(data, tmp_path):
    (data / "unlabeled/12.png").rename(data / f"unlabeled/{'a' * 250}.png")
    omni_tf.run(run=tmp_path / "run", data=data, views=1, control=False, **ONE_STEP)
    assert len(list(tmp_path.glob("run/pseudo_labels/*/*/aaa*"))) == 2


def test_tables_resaved_by_a_spreadsheet_change_nothing(copied_run):
    omni_tf.evaluate(run=copied_run)
    before = (copied_run / "report.html").read_bytes()
    for table in [copied_run / "to_label.csv", *copied_run.glob("*/history.csv")]:
        text = table.read_text().replace(",", ";").replace(".", ",")
        table.write_bytes(f"{text}Geröll\r\n".encode("cp1252"))
    omni_tf.evaluate(run=copied_run)
    assert (copied_run / "report.html").read_bytes() == before
    saved = (copied_run / "to_label.csv").read_bytes()
    omni_tf.suggest(run=copied_run)
    assert (copied_run / "to_label.csv").read_bytes() == saved


def test_a_truncated_file_of_a_run_is_reported_or_is_ignored(copied_run):
    ignored_names = []
    files = [*copied_run.glob("student1/**/*"), *copied_run.glob("*.json")]
    cases = [(file, 0.5) for file in sorted(files) if file.suffix in (".json", ".npy")]
    # NumPy raises another error for an empty file.
    for file, fraction in *cases, (copied_run / "student1/seen.npy", 0):
        content = file.read_bytes()
        file.write_bytes(content[: int(fraction * len(content))])
        try:
            omni_tf.evaluate(run=copied_run, models=["student1"], split="val")
            ignored_names.append(file.name)
        except UserError as error:
            assert str(file) in str(error)
        file.write_bytes(content)
    assert "device.json" in ignored_names and "seen.npy" not in ignored_names


def test_a_tilde_is_the_home_directory(finished_run, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run, tmp_path / "home/run")
    omni_tf.check(data=data, run="~/new", json="~/check.json")
    omni_tf.evaluate(run="~/run", models="teacher", json=Path("~/scores.json"))
    names = {path.name for path in (tmp_path / "home").iterdir()}
    assert names == {"run", "new", "check.json", "scores.json"}
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("command", "kwargs"),
    [
        ("train", {"steps": "10"}),
        ("train", {"steps": 2.5}),
        ("train", {"steps": True}),
        ("train", {"size": (256, 512)}),
        ("train", {"zoom": 1.5}),
        ("train", {"zoom": (1, 2, 3)}),
        ("train", {"flip": "no"}),
        ("train", {"data": 3}),
        ("train", {"data": [None]}),
        ("train", {"run": None}),
        ("train", {"labeled": ["a.png"]}),
        ("train", {"stepz": 1}),
        ("distill", {"keep": "most"}),
        ("evaluate", {"models": 1}),
        ("check", {"json": True}),
        ("predict", {"images": np.zeros((4, 4, 3)), "out": "x"}),
    ],
)
def test_a_wrong_type_names_its_flag(command, kwargs):
    with pytest.raises(UserError, match=next(iter(kwargs))):
        getattr(omni_tf, command)(**kwargs)


def test_numbers_and_lists_come_in_any_common_type():
    options = TrainOptions(steps=1e3, seed=np.int64(1), zoom=[1, np.float32(2)], data=iter("ab"))
    assert options == TrainOptions(steps=1000, seed=1, zoom=(1, 2), data=["a", "b"])
    assert [type(TrainOptions(labeled=n).labeled) for n in (1, 1.0)] == [int, float]
