"""A student's options and pseudo-labels, through `distill`."""

import numpy as np
import pytest
from helpers import make_scene, save_image, write_dataset

import omni_tf
from omni_tf.inference.labeler import Labeler
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.segmentation.store import PARTIAL_MASK_CHANNEL, MaskStore
from omni_tf.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("fake_trainer")

BASE_OPTIONS = {"pseudo_labels": "stored", "pseudo_loss": "same", "mix": "none", "strong": False}
BASE_OPTIONS |= {"weighting": False, "drop": 0, "steps": 3, "views": 1}


@pytest.fixture
def run(data, tmp_path, fake_trainer):
    omni_tf.train(run=tmp_path / "run", data=data, width=4, steps=8, learning_rate=0.05, ema=0)
    return tmp_path / "run"


@pytest.mark.usefixtures("untraced")
def test_every_student_option_changes_the_weight_update(run, tmp_path, fake_trainer, monkeypatch):
    def compute_update(**kwargs):
        omni_tf.distill(run=run, name="student", overwrite=True, **(BASE_OPTIONS | kwargs))
        return fake_trainer.trainers.pop().compute_real_update()

    monkeypatch.setattr("omni_tf.pipeline.model_training._score_model", lambda *_: None)
    save_image(tmp_path / "partial/11.png", make_scene(50)[1])
    both = {"pseudo_labels": "both"}
    options = [
        {},
        {"views": 2},
        {"from_teacher": False},
        {"keep": 2, "select": "random"},
        {"unlabeled_share": 0.75},
        {"pseudo_loss": "cross-entropy"},
        {"pseudo_loss": "symmetric"},
        {"mix": "cow"},
        {"mix": "cut"},
        {"strong": True},
        {"weighting": True},
        {"drop": 0.3},
        {"band": (0, 0.8)},
        {"temperature": 1},
        {"temperature": 2},
        both | {"threshold": 1},
        both | {"threshold": 0},
        {"pseudo_labels": "online", "threshold": 0.5, "views": None, "drop": None},
        {"partial_masks": tmp_path / "partial"},
    ]
    results = [compute_update(**kwargs) for kwargs in options]
    assert compute_update() == results[0]
    assert [
        kwargs for kwargs, result in zip(options, results, strict=True) if results.count(result) > 1
    ] == []


def test_labeling_takes_the_devices_precision_unless_one_is_requested(run, monkeypatch):
    monkeypatch.setattr(Device, "precision", "mixed_bfloat16")
    for requested, dtype in (None, "bfloat16"), ("float32", "float32"):
        student = omni_tf.distill(run=run, steps=1, views=1, precision=requested).parent
        (network,) = Labeler(student).predictor.networks
        assert network.layers[1].compute_dtype == dtype
    _, first, second = RunDirectory(run).list_models()
    assert first.pseudo_labels != second.pseudo_labels


def test_students_share_the_labels_of_the_same_teachers_and_views(run, monkeypatch, capsys):
    omni_tf.distill(run=run, steps=1, views=2)
    with monkeypatch.context() as patch:
        patch.setattr(MaskStore, "write_label", None)
        omni_tf.distill(run=run, steps=2, views=2, drop=0.3, keep=3, width=2)
    assert "using the stored labels of 5 images" in capsys.readouterr().out
    omni_tf.distill(run=run, steps=1, views=1, name="other")
    first, second, other = (
        RunDirectory(run).get_best_model(n) for n in ("student1", "student2", "other")
    )
    assert first.pseudo_labels == second.pseudo_labels != other.pseudo_labels
    assert (second.path / "pseudo_labels").resolve() == second.pseudo_labels

    omni_tf.distill(run=run, steps=3, views=2, name="other", overwrite=True)
    assert list((run / "pseudo_labels").iterdir()) == [first.pseudo_labels]


@pytest.mark.usefixtures("untraced")
def test_the_fractions_of_each_class_and_the_correctness_are_reported(
    data, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    run = tmp_path / "run"
    omni_tf.train(run=run, data=data, width=4, steps=8, learning_rate=0.05, ema=0)
    capsys.readouterr()
    # In the precision of `evaluate`, so that both count the same pixels as correct.
    omni_tf.distill(run=run, precision="float32", **(BASE_OPTIONS | {"drop": 0.5}))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    percentages = np.float64(
        [row[1:4] for row in rows if row[:1] in (["ground"], ["plant"], ["stone"])]
    )
    assert percentages[:, :2].sum(0) == pytest.approx([100, 100], abs=0.02)
    assert (percentages[:, 2] >= 50).all() and percentages[:, 2].mean() < 65
    (row,) = RunDirectory(run).list_models()[1].read_history()
    assert sum(fraction for key, fraction in row.items() if "predicted" in key) == pytest.approx(1)
    assert 0.3 < row["kept plant"] < 0.8

    bands = read_json(run / "student1/confidence.json")
    accuracy = omni_tf.evaluate(run=run, split="val")["models"]["teacher"]["pixel_accuracy"]
    assert sum(band["labels"] for band in bands) == 2 * 32 * 48
    assert sum(band["right"] for band in bands) / (2 * 32 * 48) == pytest.approx(accuracy)
    assert (run / "student1/confidence.png").exists()
    with pytest.raises(UserError, match="Widen the band"):
        omni_tf.distill(run=run, **(BASE_OPTIONS | {"band": (0, 0.1)}))


def test_partial_masks_reach_the_matching_images_only(run, tmp_path, fake_trainer):
    partial_mask = np.full((32, 48), 255, np.uint8)
    partial_mask[:8] = 2
    save_image(tmp_path / "partial/12_coarse.png", partial_mask)
    omni_tf.distill(run=run, partial_masks=tmp_path / "partial", **BASE_OPTIONS)
    samples = fake_trainer.get_trainer("student1").data.pseudo_labeled
    received = {sample.name: sample.labels()[..., PARTIAL_MASK_CHANNEL] for sample in samples}
    np.testing.assert_array_equal(received.pop("unlabeled/12.png"), partial_mask)
    assert len(received) == 4 and (np.array(list(received.values())) == 255).all()
    (tmp_path / "partial/12_coarse.png").rename(tmp_path / "partial/other.png")
    with pytest.raises(UserError, match="no mask named after"):
        omni_tf.distill(run=run, partial_masks=tmp_path / "partial")


@pytest.mark.usefixtures("unoptimized_graphs")
def test_a_student_that_is_worse_is_reported_as_worse(tmp_path, monkeypatch, capsys):
    data, run = write_dataset(tmp_path / "data", train=4, val=10, unlabeled=4), tmp_path / "run"
    omni_tf.train(run=run, data=data, width=4, steps=30, learning_rate=0.05)
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    for seed in range(14, 18):
        save_image(tmp_path / f"wrong/{seed}.png", (make_scene(seed)[1] + 1) % 3)
    kwargs = {"partial_masks": tmp_path / "wrong", "unlabeled_share": 0.8, "steps": 30}
    omni_tf.distill(run=run, control=True, **(BASE_OPTIONS | kwargs))
    metrics = omni_tf.evaluate(run=run)
    assert "It is behind with this seed." in capsys.readouterr().out
    omni_tf.distill(run=run, control=True, seeds=2, **(BASE_OPTIONS | kwargs))
    omni_tf.evaluate(run=run)
    assert "It is worse: the unlabeled images did harm." in capsys.readouterr().out
    for row in metrics["comparisons"]:
        student, baseline = (metrics["models"][row[key]]["miou"] for key in ("student", "rival"))
        assert row["interval"][0] <= row["gain"] == pytest.approx(student - baseline)
    assert [row["role"] for row in metrics["comparisons"]] == ["teacher", "control"]


@pytest.mark.usefixtures("untraced")
def test_the_poster_recipe_trains_and_loads_weights_for_each_model(
    data, tmp_path, monkeypatch, fake_trainer
):
    loaded = []
    monkeypatch.setattr(
        "omni_tf.pipeline.model_training.load_pretrained", lambda _, *a: loaded.append(a)
    )
    kwargs = {"run": tmp_path / "run", "steps": 2}
    omni_tf.train(data=data, recipe="poster", batch_size=2, weights=tmp_path, **kwargs)
    omni_tf.distill(rounds=2, **kwargs)
    omni_tf.distill(model="unet", **kwargs)
    for trainer in fake_trainer.trainers[:2]:  # a NaN loss would raise
        initial = b"".join(weight.tobytes() for weight in trainer.initial_weights)
        assert trainer.compute_real_update() != initial
    assert loaded == [("resnet50", tmp_path)] * 3
    assert len(omni_tf.evaluate(run=tmp_path / "run", tta=True)["models"]) == 4
