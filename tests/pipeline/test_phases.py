"""The commands, chained through a run directory."""

import shutil

import numpy as np
import pytest
from fake_trainer import use_fake_trainer
from helpers import (
    CLASSES,
    build_fake_network,
    get_stems,
    load_weights,
    make_scene,
    save_image,
    write_dataset,
)
from PIL import Image

import omni_tf
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.naming import choose_model_name
from omni_tf.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("fake_trainer")

TEACHER_OPTIONS = {"width": 4, "steps": 30, "batch_size": 4, "learning_rate": 0.05}


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omni_tf.training.networks.build_network", build_fake_network)
        use_fake_trainer(patch)
        omni_tf.train(
            run=root / "run", data=write_dataset(root / "data"), labeled=4, **TEACHER_OPTIONS
        )
        omni_tf.train(run=root / "run", **(TEACHER_OPTIONS | {"steps": 1, "learning_rate": 1e-6}))
    return root / "run"


@pytest.fixture
def run(trained_run, tmp_path):
    """A run with an accurate teacher and an untrained teacher2."""
    return shutil.copytree(trained_run, tmp_path / "run")


def get_model_names(run):
    return [model.name for model in RunDirectory(run).list_finished_models()]


def test_repeating_a_command_trains_nothing(run, fake_trainer, capsys):
    omni_tf.distill(run=run, steps=2)
    before = {path: path.stat().st_mtime_ns for path in run.glob("*/model.keras")}
    omni_tf.train(run=run, **TEACHER_OPTIONS)
    omni_tf.distill(run=run, steps=2)
    assert capsys.readouterr().out.count("already trained") == 2
    assert fake_trainer.names == ["student1"]
    assert {path: path.stat().st_mtime_ns for path in run.glob("*/model.keras")} == before


def test_a_named_model_is_replaced_only_on_request(run):
    before = (run / "teacher2/model.keras").read_bytes()
    with pytest.raises(UserError, match="--overwrite"):
        omni_tf.train(run=run, name="teacher2", **TEACHER_OPTIONS)
    assert (run / "teacher2/model.keras").read_bytes() == before
    omni_tf.train(run=run, name="teacher2", overwrite=True, **TEACHER_OPTIONS)
    assert RunDirectory(run).list_models()[1].spec.settings.steps == 30


def test_overwrite_rejects_an_ambiguous_model(run):
    with pytest.raises(UserError, match="could mean teacher or teacher2"):
        omni_tf.train(run=run, overwrite=True, seed=9, **TEACHER_OPTIONS)
    with pytest.raises(UserError, match="other data"):
        omni_tf.train(run=run, overwrite=True, name="teacher2", labeled=2, **TEACHER_OPTIONS)
    second = RunDirectory(run).list_models()[1]
    assert choose_model_name(RunDirectory(run), second.spec, overwrite=True) == "teacher2"


def test_overwrite_never_replaces_a_students_teacher(copied_run):
    options = {"run": copied_run, "steps": 1, "views": 1}
    before = omni_tf.distill(**options).read_bytes()  # student2, of the first round
    with pytest.raises(UserError, match="by its student"):
        omni_tf.distill(teachers=["student2"], name="student2", overwrite=True, **options)
    assert (
        omni_tf.distill(teachers=["student2"], overwrite=True, **options).parent.name == "student3"
    )
    assert (copied_run / "student2/model.keras").read_bytes() == before


def test_a_student_is_not_compared_with_a_teacher_that_was_replaced(copied_run):
    omni_tf.train(run=copied_run, overwrite=True, **TEACHER_OPTIONS | {"steps": 1})
    rows = omni_tf.evaluate(run=copied_run)["comparisons"]
    assert [row["rival"] for row in rows] == ["control1"]


def test_masks_that_now_mean_other_classes_are_other_data(run, data):
    (data / "classes.txt").write_text("1 ground\n0 plant\n2 stone")
    with pytest.raises(UserError, match="labeled images: 4 edited"):
        omni_tf.train(run=run, data=data, **TEACHER_OPTIONS)
    with pytest.raises(UserError, match="other classes than"):
        omni_tf.evaluate(run=run, data=data)


def test_other_data_is_shown_and_replaces_the_run_only_on_request(run, data):
    save_image(data / "val/masks/6.png", make_scene(50)[1])
    for command in omni_tf.train, omni_tf.distill:
        with pytest.raises(UserError, match=r"val images: 1 edited \(val/images/6.png\)"):
            command(run=run, data=data, **TEACHER_OPTIONS)
    with pytest.raises(UserError, match=r"labeled images: 1 added(.|\n)*--overwrite"):
        omni_tf.train(run=run, labeled=5, **TEACHER_OPTIONS)
    (run / "notes.txt").write_text("mine")
    omni_tf.train(run=run, data=data, overwrite=True, **TEACHER_OPTIONS)
    assert get_model_names(run) == ["teacher"]
    assert RunDirectory(run).read_data_record()["sources"] == [str(data)]
    assert (run / "notes.txt").exists()


def test_moved_data_is_the_same_data(run, data, capsys):
    omni_tf.train(run=run, data=data, **TEACHER_OPTIONS)
    assert "already trained" in capsys.readouterr().out
    shutil.rmtree(data)
    with pytest.raises(UserError, match=r"no longer at .* --data"):
        omni_tf.evaluate(run=run)


def test_the_student_learns_from_the_best_teachers_labels_and_no_held_out_image(
    run, tmp_path, fake_trainer
):
    for seed in 6, 8, 60:  # val, test, new
        save_image(tmp_path / "extra" / f"{seed}.png", make_scene(seed)[0])
    omni_tf.distill(run=run, unlabeled=[tmp_path / "extra"], learning_rate=0.05)
    data = fake_trainer.get_trainer("student1").data
    used = [*data.labeled, *data.pseudo_labeled]
    assert sorted(map(int, get_stems(used))) == [0, 1, 2, 3, 4, 5, 11, 12, 13, 14, 15, 60]
    assert sum(sample.ground_truth is not None for sample in used) == len(data.labeled) == 4
    assert list(read_json(run / "student1/config.json")["distillation"]["teachers"]) == ["teacher"]
    labels = np.asarray(Image.open(run / "student1/pseudo_labels/extra1/60.png.png"))
    assert (labels == make_scene(60)[1]).mean() > 0.9
    assert omni_tf.evaluate(run=run, models=["student1"])["models"]["student1"]["miou"] > 0.8


def test_rounds_chain_and_share_a_control_of_the_same_length(run, capsys):
    omni_tf.distill(run=run, steps=2, rounds=2, control=True, views=2, from_teacher=False)
    assert get_model_names(run) == ["teacher", "teacher2", "student1", "student2", "control1"]
    *_, second, control = RunDirectory(run).list_models()
    assert list(second.spec.distillation.teachers) == ["student1"]
    assert control.spec.settings == second.spec.settings
    assert (len(np.load(control.thumbnails_path)), len(np.load(second.thumbnails_path))) == (4, 11)
    omni_tf.evaluate(run=run)
    assert "student2 minus control1" in capsys.readouterr().out


def test_a_control_starts_where_its_students_chain_did_and_never_from_a_student(run, fake_trainer):
    omni_tf.distill(run=run, steps=2, rounds=2, control=True, views=1)
    specs = {model.name: model.spec for model in RunDirectory(run).list_models()[2:]}
    assert {name: (spec.start["name"], spec.settings.steps) for name, spec in specs.items()} == {
        "student1": ("teacher", 2),
        "student2": ("student1", 2),
        "control1": ("teacher", 2),
        "control2": ("teacher", 4),
    }
    for name, spec in specs.items():
        initial_weights = np.concatenate(fake_trainer.get_trainer(name).initial_weights, axis=None)
        np.testing.assert_array_equal(initial_weights, load_weights(run, spec.start["name"]))
    with pytest.raises(UserError, match="--from-teacher needs"):
        omni_tf.distill(run=run, width=5, from_teacher=True)


def test_two_teachers_select_by_their_disagreement_for_a_student_of_another_size(run):
    options = {"select": "epistemic", "keep": 3, "size": "16x24", "steps": 2, "from_teacher": False}
    omni_tf.distill(run=run, teachers=["teacher", "teacher2"], **options)
    rows = sorted(read_json(run / "student1/selection.json"), key=lambda row: row["epistemic"])
    assert [row["kept"] for row in rows] == [True] * 3 + [False] * 4
    assert rows[0]["epistemic"] > 0
    assert len(np.load(run / "student1/seen.npy")) == 4 + 3
    with pytest.raises(UserError, match="same --size"):
        omni_tf.evaluate(run=run, ensemble=["teacher", "student1"])


@pytest.mark.draws
def test_evaluate_scores_models_ensembles_and_views(run, tmp_path):
    options = {"run": run, "tta": True, "ensemble": ["teacher", "teacher2"]}
    metrics = omni_tf.evaluate(json=tmp_path / "scores.json", **options)
    assert metrics == read_json(tmp_path / "scores.json") == read_json(run / "metrics.json")
    assert (metrics["split"], metrics["images"]) == ("test", 3)
    strong, weak, ensemble = (
        metrics["models"][n] for n in ("teacher", "teacher2", "teacher+teacher2")
    )
    assert strong["miou"] > 0.8 > weak["miou"]
    assert ensemble["pooled_dice"] == pytest.approx(
        (strong["pooled_dice"] + weak["pooled_dice"]) / 2
    )
    assert list(strong["iou"]) == CLASSES
    assert strong["tta"].keys() == strong.keys() - {"tta"}
    jittered = omni_tf.evaluate(run=run, tta=True, models=["teacher"], view_jitter=(0.1, 0.5))
    assert jittered["models"]["teacher"]["tta"]["miou"] < strong["tta"]["miou"] - 0.1
    for name in "curves", "panels":
        assert np.asarray(Image.open(run / "figures" / f"{name}.png")).std() > 10


def test_other_data_is_scored_unless_the_models_trained_on_it(run, tmp_path):
    unseen = write_dataset(tmp_path / "unseen", first_seed=100, top=4)
    assert omni_tf.evaluate(run=run, data=unseen)["images"] == 4
    with pytest.raises(UserError, match="teacher trained on 4 of the images"):
        omni_tf.evaluate(run=run, data=write_dataset(tmp_path / "seen", top=8))
    (unseen / "classes.txt").write_text("a\nb\nc")
    with pytest.raises(UserError, match="has the classes a, b, c"):
        omni_tf.evaluate(run=run, data=unseen)


def test_a_flat_directory_is_scored_on_the_fraction_that_was_held_out(tmp_path):
    omni_tf.train(
        run=tmp_path / "run", data=write_dataset(tmp_path / "flat", top=10), **TEACHER_OPTIONS
    )
    metrics = omni_tf.evaluate(run=tmp_path / "run")
    assert (metrics["split"], metrics["images"]) == ("val", 2)
    with pytest.raises(UserError, match=r"no unlabeled images.*--unlabeled"):
        omni_tf.distill(run=tmp_path / "run")


def test_errors_in_the_run_directory_are_reported(run):
    with pytest.raises(UserError, match="named nobody; it has teacher, teacher2"):
        omni_tf.distill(run=run, teachers=["nobody"])
    with RunDirectory(run).acquire_lock(), pytest.raises(UserError, match="Another command"):
        omni_tf.train(run=run, **TEACHER_OPTIONS)
    (run / "teacher/model.keras").write_text("truncated")
    with pytest.raises(UserError, match=r"model\.keras is damaged"):
        omni_tf.evaluate(run=run)
    write_json(run / "run.json", {"format": 99})
    with pytest.raises(UserError, match="newer omni-tf"):
        omni_tf.evaluate(run=run)


def test_images_of_mixed_sizes_train_on_crops_and_are_labeled_whole(data, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    monkeypatch.setattr("omni_tf.tasks.segmentation.store.MEMMAP_THRESHOLD_PIXELS", 2000)
    sizes = {0: (100, 60), 6: (70, 90), 8: (20, 130), 11: (90, 75)}
    for seed, size in sizes.items():
        for path in data.rglob(f"{seed}.png"):
            save_image(path, make_scene(seed, size)[path.parent.name == "masks"])
    run = tmp_path / "run"
    omni_tf.train(run=run, data=data, crop="32x32", **TEACHER_OPTIONS)
    omni_tf.distill(run=run, learning_rate=0.05)
    labels = np.asarray(Image.open(run / "student1/pseudo_labels/unlabeled/11.png.png"))
    assert (labels == make_scene(11, sizes[11])[1]).mean() > 0.9
    assert all(model["miou"] > 0.8 for model in omni_tf.evaluate(run=run)["models"].values())
    with pytest.raises(UserError, match="no effect"):
        omni_tf.train(run=run, size="32x48", crop="64x64")
