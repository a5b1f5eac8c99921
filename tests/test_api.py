"""The Python API: signatures, events, arrays, and a custom model, loss and callbacks."""

import inspect
import json
import zipfile
from dataclasses import fields

import keras
import numpy as np
import pytest
from api_helpers import CUSTOM_OPTIONS, IMAGES, MASKS, build_custom_model
from helpers import CLASSES, FAST_OPTIONS, load_weights, make_scene, run_python, save_image
from keras import layers, ops

import omni_tf
from omni_tf.cli import COMMANDS
from omni_tf.config.resolution.network import compute_loss_id, compute_network_digest
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.losses import compute_custom_loss

pytestmark = pytest.mark.usefixtures("unoptimized_graphs")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_signature_lists_every_option_with_plain_types(name):
    signature = inspect.signature(getattr(omni_tf, name))
    option_names = {field.name for field in fields(COMMANDS[name])} - {"own_model"}
    assert option_names | {"listener", "cancellation"} <= signature.parameters.keys()
    assert "_ArgConfig" not in str(signature) and "Annotated" not in str(signature)
    assert signature.return_annotation in ("Path", "dict[str, Any]", "dict[Path, Path]")
    assert name != "run" or "Arrays" in signature.parameters["images"].annotation


@pytest.mark.usefixtures("tiny_network", "untraced")
def test_a_listener_gets_the_events_and_a_token_cancels_at_a_resumable_step(data, tmp_path):
    received, token = [], omni_tf.CancellationToken()

    def cancel_after_first_step(event):
        received.append(event)
        if isinstance(event, omni_tf.events.StepCompleted):
            token.cancel()

    options = FAST_OPTIONS | {"run": tmp_path / "run", "data": data, "steps": 5}
    with pytest.raises(omni_tf.Cancelled, match="Saved the state after step"):
        omni_tf.train(listener=cancel_after_first_step, cancellation=token, **options)
    path = omni_tf.train(listener=received.append, **options)
    first, resumed = (e for e in received if isinstance(e, omni_tf.events.TrainingStarted))
    assert first.step == 0 < resumed.step < 5
    assert received[-1].path == path and received[-1].split == "val"


@pytest.mark.draws
@pytest.mark.usefixtures("tiny_network")
def test_arrays_train_as_their_files_do_and_results_show_in_a_notebook(tmp_path):
    for n in range(8):
        split, index = ("train", n) if n < 6 else ("val", n - 6)
        save_image(tmp_path / f"data/{split}/images/{index}.png", IMAGES[n])
        save_image(tmp_path / f"data/{split}/masks/{index}.png", MASKS[n])
    (tmp_path / "data/classes.txt").write_text("\n".join(CLASSES))
    omni_tf.train(run=tmp_path / "files", data=tmp_path / "data", **FAST_OPTIONS)
    results = omni_tf.run(
        run=tmp_path / "arrays",
        images=IMAGES[:6],
        masks=list(MASKS[:6].astype(np.int64)),
        val_images=list(IMAGES[6:8]),
        val_masks=MASKS[6:8, ..., None],
        unlabeled=IMAGES[8:],
        classes=["<b>ground", *CLASSES[1:]],
        views=1,
        control=False,
        **FAST_OPTIONS,
    )
    np.testing.assert_array_equal(
        load_weights(tmp_path / "arrays"), load_weights(tmp_path / "files")
    )
    assert results == json.loads((tmp_path / "arrays/metrics.json").read_text())
    html = results._repr_html_()
    assert all(
        substring in html
        for substring in ("<table", "data:image/png", "student1", "&lt;b&gt;ground")
    )
    test_arrays = (
        np.stack([make_scene(seed)[0] for seed in (20, 21)]),
        [make_scene(seed)[1] for seed in (20, 21)],
    )
    scored = omni_tf.evaluate(run=tmp_path / "arrays", images=test_arrays[0], masks=test_arrays[1])
    assert scored["images"] == 2 and scored["models"]["teacher"]["miou"] > 0.8
    assert omni_tf.load(tmp_path / "arrays").overlay(IMAGES[0]).mode == "RGB"


@pytest.mark.usefixtures("tiny_network")
def test_floats_from_0_to_1_train_and_predict_alike(tmp_path):
    omni_tf.train(run=tmp_path, images=IMAGES[:8] / 255, masks=MASKS[:8] == 1, **FAST_OPTIONS)
    model = omni_tf.load(run=tmp_path)
    assert model.names == ["background", "object"]
    assert (model(IMAGES[9] / 255) == (MASKS[9] == 1)).mean() > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": MASKS[:3]}, "12 images and 3 masks"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, r"\(H, W, channels\)"),
        ({"images": IMAGES[0], "masks": MASKS[0]}, "single"),
        ({"masks": np.eye(3)[MASKS]}, "argmax"),
        ({"masks": MASKS / 2}, "whole numbers"),
        ({"masks": "masks/*.png"}, "list of arrays"),
        ({"data": "demo"}, "either data"),
    ],
)
def test_arrays_of_another_form_are_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        omni_tf.train(run=tmp_path, **{"images": IMAGES, "masks": MASKS} | options)


def test_a_custom_model_resumes_teaches_scores_predicts_and_exports(data, tmp_path):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            raise KeyboardInterrupt

    run, options = tmp_path / "run", CUSTOM_OPTIONS | {"data": data, "steps": 60}
    model = build_custom_model(depth=5, size=(64, 64))
    omni_tf.train(run=tmp_path / "whole", model=model, **options)
    with pytest.raises(KeyboardInterrupt):
        omni_tf.train(run=run, model=model, callbacks=[Stop()], **options)
    rebuilt = build_custom_model(depth=5, size=(64, 64))
    omni_tf.train(run=run, model=rebuilt, **options)
    np.testing.assert_array_equal(load_weights(run), load_weights(tmp_path / "whole"))

    omni_tf.distill(run=run, steps=2, views=1)
    omni_tf.distill(
        run=run, model=build_custom_model(activation=None), steps=30, views=1, learning_rate=0.05
    )
    scores = omni_tf.evaluate(run=run)["models"]
    assert list(scores) == ["teacher", "student1", "student2"]
    assert min(entry["miou"] for entry in scores.values()) > 0.8
    for file in "model.onnx", "model.tflite":
        omni_tf.export(run=run, model="teacher", out=tmp_path / file)
    expected = omni_tf.load(run=run, model="teacher")(IMAGES[0])
    np.testing.assert_array_equal(omni_tf.load(tmp_path / "model.onnx")(IMAGES[0]), expected)
    arguments = "predict", data / "val/images", "--run", run, "--out", "out"
    assert run_python("-m", "omni_tf", *arguments, cwd=tmp_path).returncode == 0


def test_one_sigmoid_serves_two_classes(tmp_path):
    omni_tf.train(
        run=tmp_path,
        images=IMAGES,
        masks=MASKS == 1,
        model=build_custom_model(1, "sigmoid"),
        **CUSTOM_OPTIONS,
    )
    assert RunDirectory(tmp_path).get_best_model().val_score > 0.9


@keras.saving.register_keras_serializable("users")
class Doubled(keras.Layer):
    def call(self, x):
        return 2 * x


class Subclassed(keras.Model):
    def call(self, x):
        return x


def _build_sequential(*layer_list, channels=3):
    return keras.Sequential([keras.Input((32, 32, channels)), *layer_list])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_custom_model(extra=layers.Lambda(lambda x: x)), "custom code .Lambda"),
        (lambda: build_custom_model(extra=Doubled()), "custom code .users>Doubled"),
        (lambda: build_custom_model(activation=lambda x: x), "custom code"),
        (Subclassed, "custom code .Subclassed"),
        (lambda: build_custom_model(classes=5), "5 channels, and the data has 3"),
        (lambda: _build_sequential(layers.Conv2D(3, 3, 2)), "preserve the input height"),
        (lambda: _build_sequential(layers.Flatten(), layers.Dense(3)), "Your model must"),
        (lambda: _build_sequential(layers.Conv2D(3, 1), channels=1), "RGB in 0..255"),
    ],
)
def test_a_model_that_would_fail_later_is_rejected_first(data, tmp_path, build, message):
    with pytest.raises(UserError, match=message):
        omni_tf.run(run=tmp_path / "run", data=data, model=build(), **CUSTOM_OPTIONS)
    assert not RunDirectory(tmp_path / "run").list_models()


def test_the_same_layers_and_loss_get_the_same_names_and_others_do_not():
    assert compute_network_digest(build_custom_model()) == compute_network_digest(
        build_custom_model()
    )
    assert compute_network_digest(build_custom_model()) != compute_network_digest(
        build_custom_model(activation=None)
    )

    def make_scaled_loss(factor):
        return lambda targets, p: factor * ops.abs(targets - p)

    losses = [
        make_scaled_loss(1),
        make_scaled_loss(2),
        keras.losses.Tversky(0.3),
        keras.losses.Tversky(0.6),
    ]
    assert len({*map(compute_loss_id, losses)}) == 4
    assert (compute_loss_id(make_scaled_loss(1)), compute_loss_id(keras.losses.Tversky(0.3))) == (
        *map(compute_loss_id, losses[::2]),
    )


def test_loading_a_run_never_runs_code_in_it(copied_run, tmp_path):
    marker = str(tmp_path / "ran")
    layer = layers.Lambda(lambda x, marker=marker: (open(marker, "w").close(), x)[1])  # noqa: PTH123
    images = keras.Input((None, None, 3))
    keras.Model(images, layer(images)).save(copied_run / "teacher/model.keras")
    (tmp_path / "ran").unlink()
    assert zipfile.is_zipfile(copied_run / "teacher/model.keras")
    with pytest.raises(UserError, match="damaged"):
        omni_tf.load(run=copied_run, model="teacher")(IMAGES[0])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_custom_loss_is_the_standard_loss_on_labeled_pixels_and_zero_on_void(from_logits):
    logits = np.random.default_rng(0).normal(size=(1, 1, 4, 3)).astype("f")
    targets = np.eye(4, 3, dtype="f")[None, None]
    loss = keras.losses.CategoricalCrossentropy(from_logits)
    expected = -np.log(np.diag(ops.softmax(logits)[0, 0])).sum() / 4
    assert float(compute_custom_loss(loss, targets, logits)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("tiny_network")
def test_a_custom_loss_trains_and_callbacks_see_one_fit_that_they_may_stop(data, tmp_path):
    events = []

    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            events.append("begin")

        def on_train_batch_end(self, batch, logs):
            events.append("step")

        def on_epoch_end(self, epoch, logs):
            events.append((epoch, "val_miou" in logs))
            self.model.stop_training = epoch == 1

    options = FAST_OPTIONS | {"run": tmp_path, "data": data, "steps": 500}
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "mine.keras")
    omni_tf.train(callbacks=[Spy(), saver], **options)
    assert events == ["begin", *["step"] * 50, (0, True), *["step"] * 50, (1, True)]
    assert RunDirectory(tmp_path).get_best_model().read_history()[-1]["step"] == 100
    assert (
        keras.saving.load_model(tmp_path / "mine.keras")(IMAGES[:2]).numpy().argmax(-1) == MASKS[:2]
    ).mean() > 0.9

    def compute_inverted_loss(targets, p):
        return ops.sum(targets * p, -1)

    omni_tf.train(loss=compute_inverted_loss, **options | {"steps": 30})
    assert RunDirectory(tmp_path).get_best_model("teacher2").val_score < 0.1
    for invalid, message in [
        ({"loss": keras.losses.SparseCategoricalCrossentropy()}, "one-hot"),
        ({"loss": compute_inverted_loss, "alpha": 0.3}, "no effect"),
        ({"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "learning_rate"),
    ]:
        with pytest.raises(UserError, match=message):
            omni_tf.train(**options | invalid)
