"""A teacher's options and its real training, through `train`."""

import numpy as np
import pytest
from helpers import load_weights, make_scene, save_image, write_dataset

import omni_tf
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("tiny_network")

BASE_OPTIONS = {"width": 4, "steps": 3, "batch_size": 4, "learning_rate": 0.01, "ema": 0}


@pytest.mark.usefixtures("untraced")
def test_every_option_changes_the_weight_update(data, tmp_path, fake_trainer, monkeypatch):
    def compute_update(run, **kwargs):
        omni_tf.train(run=tmp_path / run, data=data, **(BASE_OPTIONS | kwargs))
        return fake_trainer.trainers.pop().compute_real_update()

    monkeypatch.setattr("omni_tf.pipeline.model_training._score_model", lambda *_: None)
    base = compute_update("base")
    assert compute_update("again") == base
    options = {
        "recipe": "thesis",
        "name": "other",
        "labeled": 3,
        "width": 5,
        "size": "16x32",
        "crop": "16x32",
        "steps": 4,
        "batch_size": 3,
        "seed": 1,
        "alpha": 0.1,
        "beta": 0.1,
        "tversky": "pooled",
        "cross_entropy": 0,
        "learning_rate": 0.02,
        "optimizer": "sgd",
        "ema": 0.9,
        "mix_labeled": "cow",
        "schedule": "constant",
        "weight_decay": 1,
        "zoom": (1, 1),
        "rotation": 20,
        "flip": False,
        "jitter": (1, 1),
        "precision": "float32" if get_device().bfloat16_cpu else "mixed_bfloat16",
    }
    assert [k for k, v in options.items() if compute_update(k, **{k: v}) == base] == []


def test_the_saved_model_has_the_trainers_settings_and_weights(data, tmp_path, fake_trainer):
    omni_tf.train(run=tmp_path / "run", data=data, precision="float32", **BASE_OPTIONS)
    (trainer,), model = fake_trainer.trainers, RunDirectory(tmp_path / "run").get_best_model()
    assert model.spec.settings == trainer.settings
    exported = np.concatenate(trainer.export_network().get_weights(), axis=None)
    np.testing.assert_array_equal(load_weights(tmp_path / "run"), exported)
    assert not np.array_equal(exported, np.concatenate(trainer.initial_weights, axis=None))


def test_alpha_and_beta_trade_recall_against_precision(tmp_path):
    """The rare class overlaps the other in color."""
    data = write_dataset(tmp_path / "data", train=8, val=4)
    (data / "classes.txt").write_text("ground\nplant")
    for path in data.glob("*/images/*.png"):
        seed = int(path.stem)
        mask = np.uint8(make_scene(seed)[1] + make_scene(seed + 50)[1] == 4)
        noise = np.random.default_rng(seed).normal(0, 40, (32, 48, 3))
        save_image(path, np.clip(120 + 15 * mask[..., None] + noise, 0, 255).astype(np.uint8))
        save_image(path.parents[1] / "masks" / path.name, mask)
    for name, alpha in ("precise", 0.1), ("sensitive", 0.9):
        kwargs = BASE_OPTIONS | {
            "steps": 50,
            "learning_rate": 0.05,
            "alpha": alpha,
            "beta": 1 - alpha,
        }
        omni_tf.train(run=tmp_path / "run", data=data, name=name, zoom=(1, 1), **kwargs)
    low_alpha, high_alpha = omni_tf.evaluate(run=tmp_path / "run")["models"].values()
    assert low_alpha["precision"] > high_alpha["precision"] + 0.01
    assert low_alpha["recall"] < high_alpha["recall"] - 0.01


def test_the_model_is_the_best_state_on_val_not_the_last(data, tmp_path):
    for path in data.glob("val/masks/*"):  # so that training lowers the score on val
        save_image(path, (make_scene(int(path.stem))[1] + 1) % 3)
    kwargs = BASE_OPTIONS | {"steps": 150, "learning_rate": 0.002, "schedule": "constant"}
    omni_tf.train(run=tmp_path, data=data, **kwargs)
    history = [row["val_miou"] for row in RunDirectory(tmp_path).list_models()[0].read_history()]
    score = omni_tf.evaluate(run=tmp_path, split="val")["models"]["teacher"]["miou"]
    assert score == pytest.approx(max(history), abs=1e-3)
    assert score > history[-1] + 2e-3


@pytest.mark.parametrize("kwargs", [{}, {"overwrite": True}, {"overwrite": True, "labeled": 2}])
@pytest.mark.usefixtures("fake_trainer", "untraced")
def test_a_nan_loss_is_an_error_and_keeps_finished_models(data, tmp_path, monkeypatch, kwargs):
    omni_tf.train(run=tmp_path, data=data, **BASE_OPTIONS)
    before = load_weights(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"NaN.*--learning-rate"):
        patch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
        omni_tf.train(run=tmp_path, **(BASE_OPTIONS | kwargs | {"learning_rate": 1e30}))
    np.testing.assert_array_equal(load_weights(tmp_path), before)
    assert omni_tf.train(run=tmp_path, **BASE_OPTIONS, seed=1).parent.name == "teacher2"


@pytest.mark.usefixtures("untraced")
def test_training_continues_through_all_void_batches(data, tmp_path):
    for path in data.glob("train/masks/*"):
        save_image(path, np.full((32, 48), 255, np.uint8))
    omni_tf.train(run=tmp_path, data=data, **BASE_OPTIONS)
    assert RunDirectory(tmp_path).list_models()[0].read_history()[0]["loss"] == 0
    assert np.isfinite(load_weights(tmp_path)).all()
