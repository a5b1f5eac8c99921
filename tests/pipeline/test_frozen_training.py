"""Real training of the detail head on a frozen encoder. The encoder is tiny and random."""

import shutil
import signal

import numpy as np
import pytest
from helpers import (
    TINY_CLI,
    block_modules,
    load_encoder_weights,
    load_weights,
    make_scene,
    run_python,
    start_python,
    use_tiny_encoder,
    wait_for_process,
    write_dataset,
)

import omni_tf
from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.models.catalog import build_network, load_network, load_pretrained
from omni_tf.models.heads import extract_encoder
from omni_tf.pipeline import scheduling
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("tiny_encoder")

SMALL_OPTIONS = {"size": "32x48", "batch_size": 4, "precision": "float32"}


def disable_reports(patch):
    """Skip the suggestions and the report of `run`, which load every model twice more."""
    patch.setattr("omni_tf.pipeline.run.write_suggestions", lambda *_: None)
    patch.setattr("omni_tf.pipeline.run.evaluate_run", lambda *_: None)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, tiny_weights):
    root = tmp_path_factory.mktemp("frozen")
    with pytest.MonkeyPatch.context() as patch:
        use_tiny_encoder(patch, tiny_weights)
        patch.setattr("omni_tf.report.figures._encode_png", lambda figure: b"")
        disable_reports(patch)
        patch.setattr(scheduling, "measure_step_timing", lambda *_: StepTiming(0, 1))
        omni_tf.run(run=root / "run", data=write_dataset(root / "data"), steps=40, **SMALL_OPTIONS)
    return root / "run"


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_run_trains_three_heads_on_the_unmodified_encoder(trained_run):
    models = RunDirectory(trained_run).list_models()
    assert [model.name for model in models] == ["teacher", "student1", "control1"]
    assert all(model.spec.settings.frozen and model.val_score > 0.8 for model in models)
    assert models[1].spec.student.pseudo_labels == "online"
    *_, semi_supervised_row, labeled_row = models[1].read_history()
    assert semi_supervised_row["kept"] > 0.5 and "kept" not in labeled_row
    lines = (models[1].path / "history.csv").read_text().splitlines()
    assert len({line.count(",") for line in lines}) == 1
    base_model = build_network("dinov2", "small", 0, 3)
    load_pretrained(base_model, "small", None)
    pretrained = np.concatenate(
        [weight.ravel() for weight in extract_encoder(base_model).get_weights()]
    )
    np.testing.assert_array_equal(load_encoder_weights(trained_run, "student1"), pretrained)


def test_the_file_the_cache_and_an_export_give_the_same_masks(run, trained_run, tmp_path, capsys):
    image, mask = make_scene(50)
    labels = omni_tf.load(run=run)(image)
    probabilities = load_network(RunDirectory(run).get_best_model().file)(
        np.stack([image, image]).astype("f")
    )
    assert (labels == np.argmax(probabilities[0], -1)).mean() > 0.999
    assert (labels == mask).mean() > 0.9

    omni_tf.predict(
        trained_run.parent / "data/test/images", tmp_path / "out", run=run, model="teacher"
    )
    saved = omni_tf.evaluate(run=run, predictions=tmp_path / "out")["models"]["predictions"]
    cached = omni_tf.evaluate(run=run, models=["teacher"], tta=True)["models"]["teacher"]
    assert saved["confusion"] == cached["confusion"] != cached["tta"]["confusion"]

    omni_tf.export(run=run, format="onnx", out=tmp_path / "model.onnx")
    assert "checked" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_head_learns_with_weighted_pseudo_labels(run):
    omni_tf.distill(run=run, steps=100, from_teacher=False, weighting=True)
    assert RunDirectory(run).get_best_model("student2").val_score > 0.8


@pytest.mark.slow
def test_a_killed_run_can_predict_and_ends_with_the_same_weights(
    trained_run, tiny_weights, tmp_path, monkeypatch
):
    cli_args = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL_OPTIONS.items()]
    command = [TINY_CLI, "run", "--data", trained_run.parent / "data", "--steps=40", *cli_args]
    process_options = {"cwd": tmp_path, "TINY_WEIGHTS": str(tiny_weights), "OMNI_TF_CACHE": "cache"}
    process = start_python(*command, **process_options)
    next(line for line in process.stdout if line.startswith("ready"))
    assert omni_tf.load(run=tmp_path / "runs/default")(make_scene(0)[0]).shape == (32, 48)
    next(line for line in process.stdout if line.startswith("student1: step"))
    process.kill()
    assert wait_for_process(process).returncode == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    disable_reports(monkeypatch)
    omni_tf.run(run=tmp_path / "runs/default", steps=40, **SMALL_OPTIONS)
    for name in "student1", "control1":
        np.testing.assert_array_equal(
            load_weights(tmp_path / "runs/default", name), load_weights(trained_run, name)
        )


@pytest.mark.slow
def test_jax_alone_trains_and_scores_a_frozen_student(run, tiny_weights, tmp_path):
    process_options = {"cwd": tmp_path, "TINY_WEIGHTS": str(tiny_weights), "KERAS_BACKEND": "jax"}
    path = block_modules(tmp_path / "blocked", "tensorflow")
    cli_args = "--steps=60", "--pseudo-labels=both", "--mix=cow"
    result = run_python(
        TINY_CLI, "distill", "--run", run, *cli_args, PYTHONPATH=path, **process_options
    )
    assert result.returncode == 0, result.stderr
    assert RunDirectory(run).get_best_model("student2").val_score > 0.8
