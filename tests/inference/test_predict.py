import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import UNSAFE_NAMES, make_scene, read_files, run_python, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import omni_tf
from omni_tf.inference.output_files import assign_output_stems
from omni_tf.runtime.files import compute_file_digest, read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.segmentation.predictor import _compile_upsampler


def test_a_moved_run_without_its_data_predicts_any_size(copied_run, tmp_path):
    record = read_json(copied_run / "run.json")
    record["data"]["sources"] = ["/gone"]
    write_json(copied_run / "run.json", record)
    sizes = {"wide.jpg": (40, 200), "in/deep/tall.png": (130, 50), "dot.png": (1, 1)}
    for name, size in sizes.items():
        save_image(tmp_path / "photos" / name, make_scene(3, size)[0])
    out = tmp_path / "out"
    written = omni_tf.predict(
        tmp_path / "photos", out, run=copied_run, overlays=True, confidence=True
    )
    for name, size in sizes.items():
        file = written[tmp_path / "photos" / name]
        assert file == (out / name).with_suffix(".png")
        mask, confidence, overlay = (
            Image.open(file.with_name(file.stem + suffix))
            for suffix in (".png", "_confidence.png", "_overlay.jpg")
        )
        assert (mask.mode, mask.size, confidence.size, overlay.size) == ("P", *[size[::-1]] * 3)
        assert np.asarray(confidence).min() >= 255 // 3
        assert size == (1, 1) or (np.asarray(mask) == make_scene(3, size)[1]).mean() > 0.75
    assert read_json(out / "predictions.json")["classes"] == UNSAFE_NAMES


@pytest.mark.parametrize("tta", [False, True])
def test_saved_predictions_get_the_models_score(copied_run, tmp_path, tta):
    source = RunDirectory(copied_run).read_data_record()["sources"][0]
    data = shutil.copytree(source, tmp_path / "data")
    for path in data.glob("test/*/9.png"):
        save_image(path, make_scene(9, (75, 100))[path.parent.name == "masks"])
    transparent_path = data / "test/images/10.png"
    alpha = np.tile(np.uint8(255 * (np.arange(48) >= 10)), (32, 1))
    save_image(transparent_path, np.dstack([Image.open(transparent_path), alpha]))
    metrics = omni_tf.evaluate(run=copied_run, data=data, tta=tta, models=["teacher"])
    scores = metrics["models"]["teacher"]
    omni_tf.predict(
        data / "test", tmp_path / "out", run=copied_run, model="teacher", tta=tta, overlays=True
    )
    moved = data.rename(tmp_path / "moved") if tta else data
    saved = omni_tf.evaluate(run=copied_run, data=moved, predictions=tmp_path / "out")
    expected = scores["tta"] if tta else scores
    assert saved["models"]["predictions"]["confusion"] == expected["confusion"]
    assert saved["models"]["predictions"]["miou"] == expected["miou"]
    assert not tta or scores["tta"]["confusion"] != scores["confusion"]


def test_a_loaded_model_returns_what_predict_writes(finished_run, tmp_path):
    model, image = omni_tf.load(run=finished_run), make_scene(40, (50, 70))[0]
    assert model.model.name == RunDirectory(finished_run).get_best_model().name
    assert model.names == UNSAFE_NAMES
    image_path = save_image(tmp_path / "a.png", image)
    (file,) = omni_tf.predict(image_path, tmp_path / "out", run=finished_run).values()
    for equivalent in image, np.float32(image), Image.fromarray(image), np.stack([image] * 2):
        assert (model(equivalent) == np.asarray(Image.open(file))).all()
    for invalid, message in (image / 255, "0 to 255"), (image.transpose(2, 0, 1), "shape"):
        with pytest.raises(UserError, match=message):
            model(invalid)


def test_an_opened_file_gets_the_same_random_views_as_in_predict(finished_run, tmp_path):
    options = {"run": finished_run, "tta": True, "views": 1, "view_jitter": (0.2, 3)}
    image_path = save_image(tmp_path / "a.png", make_scene(0)[0])
    (mask_path,) = omni_tf.predict(image_path, tmp_path / "out", **options).values()
    model = omni_tf.load(**options)
    np.testing.assert_array_equal(model(Image.open(image_path)), Image.open(mask_path))
    assert model.to_sample(Image.open(image_path)).digest == compute_file_digest(image_path)


def test_half_precision_is_opt_in_and_changes_scores_little(copied_run, tmp_path):
    half, image = {"precision": "mixed_bfloat16"}, tmp_path / "image.png"
    Image.fromarray(make_scene(7, (40, 60))[0]).save(image)

    def predict_and_score(name, **options):
        omni_tf.predict([image], run=copied_run, out=tmp_path / name, confidence=True, **options)
        metrics = omni_tf.evaluate(run=copied_run, models=["teacher"], **options)
        confidence = np.int32(Image.open(tmp_path / name / "image_confidence.png"))
        return confidence, metrics["models"]["teacher"]["pooled_iou"]

    exact, exact_score = predict_and_score("exact")
    rounded, score = predict_and_score("rounded", **half)
    assert 0 < np.abs(exact - rounded).mean() < 1
    assert 0 < abs(score - exact_score) < 0.002
    assert read_json(copied_run / "metrics.json")["arithmetic"] == "mixed_bfloat16"
    assert "images, in mixed_bfloat16</h2>" in (copied_run / "report.html").read_text()
    for invalid in "bfloat16", None:
        with pytest.raises(UserError, match="--precision takes float32"):
            omni_tf.load(run=copied_run, precision=invalid)
    with pytest.raises(UserError, match="--precision has no effect"):
        omni_tf.evaluate(run=copied_run, predictions=tmp_path / "exact", **half)


def test_nothing_but_previous_predictions_is_overwritten(finished_run, data, tmp_path):
    (tmp_path / "link").symlink_to(data / "test/images")
    before = read_files(data)
    for out in data / "test/images", tmp_path / "link", data / "test/masks":
        with pytest.raises(UserError, match="would overwrite"):
            omni_tf.predict(data / "test/images", out, run=finished_run)
    assert read_files(data) == before

    photos = save_image(tmp_path / "photos/a.jpg", make_scene(0)[0]).parent
    # The second command must not take the first one's output as an input.
    for _ in range(2):
        outputs = omni_tf.predict(photos, photos, run=finished_run)
        assert outputs == {photos / "a.jpg": photos / "a.png"}
    other = save_image(tmp_path / "other/a.jpg", make_scene(1)[0])
    assert omni_tf.predict(other, photos, run=finished_run) == {other: photos / "a-2.png"}


def test_an_unreadable_image_is_reported_and_the_others_are_predicted(finished_run, tmp_path):
    save_image(tmp_path / "in/good.png", make_scene(0)[0])
    (tmp_path / "in/bad.png").write_text("truncated")
    with pytest.raises(UserError, match=r"bad\.png cannot be read"):
        omni_tf.predict(tmp_path / "in", tmp_path / "out", run=finished_run)
    assert (tmp_path / "out/good.png").exists()


NAMES = ["a.png", "A.png", "a.jpg", "a.jpg.png", "a_confidence.png", "a-2.png", "predictions.png"]
INPUT_PATHS = st.tuples(st.sampled_from(["x", "y", "X"]), st.sampled_from(NAMES))


@given(st.lists(INPUT_PATHS, min_size=1, unique=True))
def test_two_inputs_never_share_an_output(paths):
    stems = assign_output_stems([Path("/", *components) for components in paths], {})
    suffixes = ".png", ".json", "_confidence.png", "_overlay.jpg"
    outputs = [stem.lower() + suffix for stem in stems for suffix in suffixes]
    assert "predictions.json" not in outputs
    assert len(set(outputs)) == len(outputs)


def test_no_image_size_or_count_is_retraced(finished_run):
    model = omni_tf.load(run=finished_run)
    model(make_scene(0, (60, 90))[0])
    functions = [*model.predictor._compiled_ensembles.values(), _compile_upsampler(False)]
    before = [function.experimental_get_tracing_count() for function in functions]
    model([make_scene(0, size)[0] for size in ((5, 300), (200, 200), (33, 21))])
    assert [function.experimental_get_tracing_count() for function in functions] == before


def test_a_program_that_imports_keras_first_needs_no_onednn_or_cache(finished_run, tmp_path):
    image = save_image(tmp_path / "a.png", make_scene(0)[0])
    program = f"""
import os
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # as on the processors where TensorFlow leaves it off
import keras
del os.environ["TF_ENABLE_ONEDNN_OPTS"]
import omni_tf
omni_tf.predict(["a.png"], "out", run={str(finished_run)!r})
"""
    cache = {"OMNI_TF_CACHE": str(image / "not a directory"), "TF_XLA_FLAGS": ""}
    result = run_python("-c", program, cwd=tmp_path, **cache)
    assert (tmp_path / "out/a.png").exists(), result.stderr
