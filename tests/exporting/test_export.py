import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    PROJECT,
    UNSAFE_NAMES,
    block_modules,
    build_tiny_network,
    make_class_table,
    make_scene,
    make_settings,
    run_python,
)
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import BUILDERS, RESNET, get_cached_network
from PIL import Image

import omni_tf
from omni_tf.config.settings import Levels
from omni_tf.datasets.decoding.bands import render_rgb
from omni_tf.datasets.decoding.images import Resolution, resize_to_resolution
from omni_tf.datasets.tiles import compute_tiles
from omni_tf.exporting.formats import FORMATS
from omni_tf.exporting.graph import _compute_working_size, _resize_image
from omni_tf.exporting.verification import predict_with_keras
from omni_tf.inference.exported_predictor import convert_to_input
from omni_tf.inference.predictor import Predictor
from omni_tf.models.unet import build_resnet_pyramid
from omni_tf.runtime.files import read_json, write_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.segmentation import graph
from omni_tf.tasks.segmentation.codec import MaskCodec


@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)), st.sampled_from(["bilinear", "nearest"])
)
def test_the_graph_resizes_as_training_does(size, method):
    pixels, resolution = make_scene(0, size)[0], Resolution((30, 44), method)
    expected = resize_to_resolution(Image.fromarray(pixels), resolution, size).pixels
    working_size = _compute_working_size(np.float32(size), resolution.size)
    assert tuple(working_size.numpy()) == expected.shape[:2]
    is_nearest = method == "nearest"
    actual = _resize_image(np.float32(pixels), np.float32(size), working_size, is_nearest)
    if not is_nearest:
        # Pillow rounds after each axis, and chooses the order of the axes.
        np.testing.assert_allclose(actual, expected, atol=1)
        assert abs((actual.numpy() - expected).mean()) < 0.15
    else:
        # A center that lies between two pixels may take either.
        unambiguous = (
            ((2 * np.arange(n) + 1) * source_length) % (2 * n) > 0
            for n, source_length in zip(expected.shape, size, strict=False)
        )
        assert (actual.numpy() == expected)[np.ix_(*unambiguous)].all()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("unet", "detail") else pytest.mark.slow) for n in BUILDERS],
)
def test_every_network_exports_to_every_format(name, tmp_path):
    codec = MaskCodec(make_class_table(), make_settings())
    predictor = Predictor([get_cached_network(name)[0]], codec, 1)
    image = make_scene(1, (70, 90))[0]
    (expected,) = predict_with_keras([image], predictor)
    for format_name, export_format in FORMATS.items():
        size = None if export_format.supports_dynamic_size else (70, 90)
        export_format(predictor.base_models[0], codec, size, {}).write(tmp_path / format_name)
        outputs = export_format.open(tmp_path / format_name)(image[None])
        assert (outputs["labels"][0] == expected.labels).mean() >= 0.999
        np.testing.assert_allclose(255 * outputs["confidence"][0], expected.confidence, atol=0.6)


@pytest.mark.parametrize("export_format", FORMATS)
def test_a_moved_run_exports_without_its_data(copied_run, tmp_path, export_format, capsys):
    record = read_json(copied_run / "run.json")
    missing_path = str(tmp_path / "gone")
    record["data"]["sample"]["image"], record["data"]["sources"] = missing_path, [missing_path]
    write_json(copied_run / "run.json", record)
    out = omni_tf.export(run=copied_run, format=export_format, out=tmp_path / "model")
    assert "agrees with Keras on" in capsys.readouterr().out
    assert read_json(tmp_path / "model.json")["classes"] == UNSAFE_NAMES
    image, mask = make_scene(77)
    assert (FORMATS[export_format].open(out)(image[None])["labels"][0] == mask).mean() > 0.9
    with pytest.raises(UserError, match="--overwrite"):
        omni_tf.export(run=copied_run, format=export_format, out=out)


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems reject such names.")
def test_a_saved_model_is_written_to_a_path_that_is_not_utf8(tmp_path):
    codec, path = MaskCodec(make_class_table(), make_settings()), tmp_path / "caf\udce9"
    writer = FORMATS["savedmodel"](build_tiny_network(3), codec, None, {})
    writer.write(path)
    assert writer.open(path)(make_scene(0)[0][None])["labels"].shape == (1, 32, 48)


def test_onnx_conversion_copies_the_graph_only_after_a_pass_has_failed(monkeypatch):
    """The copies of each pass would take the default model's export from 3 to 7 GB."""
    import tf2onnx

    from omni_tf.exporting.onnx_file import convert_network

    received = []

    class Optimizer:
        graph_been_opt = fails = False

        def optimize(self, graph, iteration):
            node = graph.get_nodes()[0]
            previous_proto = node.op
            node.update_proto()
            received.append((graph, node.op is not previous_proto))
            if self.fails:
                raise ValueError
            return graph

    passes = {"first": Optimizer, "second": Optimizer}
    monkeypatch.setattr(tf2onnx.optimizer, "_get_optimizers", lambda: passes)
    convert_network(lambda images: 2 * images, (16, 16))
    assert received == [(received[0][0], True)] * 2
    Optimizer.fails = True
    assert convert_network(lambda images: 2 * images, (16, 16)).graph.node


@given(st.integers(1, 3000), st.sampled_from([16, 48, 512]))
def test_the_graph_computes_the_same_tiles_as_predict(length, side):
    spans = [row_span for row_span, _ in compute_tiles((length, 1), (side, 1))]
    starts, indices = graph._compute_tile_layout(length, side)
    assert starts.numpy().tolist() == [span.source.start for span in spans]
    core_indices = [n * side + np.arange(side)[span.relative_core] for n, span in enumerate(spans)]
    np.testing.assert_array_equal(indices, np.concatenate(core_indices))


@pytest.mark.parametrize(
    ("export_format", "size"),
    [*((export_format, [64, 96]) for export_format in FORMATS), ("onnx", None)],
)
def test_a_model_trained_on_crops_exports_for_full_images(
    copied_run, tmp_path, export_format, size
):
    config = read_json(copied_run / "teacher/config.json")
    config["settings"] |= {"size": size, "crop": [20, 32]}
    write_json(copied_run / "teacher/config.json", config)
    options = {"run": copied_run, "model": "teacher"}
    size_option = {"size": "101x150"} if export_format == "litert" else {}
    path = omni_tf.export(format=export_format, out=tmp_path / "model", **options | size_option)
    runner, model = FORMATS[export_format].open(path), omni_tf.load(**options)
    for image_size in [(101, 150)] if size_option else [(101, 150), (9, 70)]:
        image = make_scene(3, image_size)[0]
        assert (runner(image[None])["labels"][0] == model(image)).mean() > 0.998


def test_an_onnx_file_alone_predicts_with_the_score_of_its_export(copied_run, tmp_path, capsys):
    file = omni_tf.export(run=copied_run, out=tmp_path / "model.onnx")
    score = read_json(tmp_path / "model.onnx.json")["score"]
    assert f"{100 * score:.2f} mIoU on 2 val images" in capsys.readouterr().out
    (tmp_path / "model.onnx.json").unlink()
    image_directory = Path(RunDirectory(copied_run).read_data_record()["sources"][0], "val/images")
    path = block_modules(tmp_path / "blocked", "tensorflow", "keras", "jax", "matplotlib")
    cli_args = ["predict", image_directory, "--model", file, "--out", "out"]
    cli_args += ["--overlays", "--confidence"]
    result = run_python("-m", "omni_tf", *cli_args, cwd=tmp_path, PYTHONPATH=f"{path}:{PROJECT}")
    assert result.returncode == 0, result.stderr
    saved = omni_tf.evaluate(run=copied_run, split="val", predictions=tmp_path / "out")
    assert saved["models"]["predictions"]["miou"] == score
    assert omni_tf.load(file).names == UNSAFE_NAMES
    with pytest.raises(UserError, match="no effect on an export"):
        omni_tf.load(file, tta=True)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        omni_tf.load(file)


@given(st.sampled_from([(), (3,), (4, 1), (5, 5, 2)]), st.floats(-9, 9), st.floats(0.1, 6e4))
def test_an_export_input_renders_as_its_source_pixels(bands, low, span):
    levels = Levels(bands, ((low, low + span),) * max(len(bands), 1), 5 if bands else 3)
    values = np.random.default_rng(0).uniform(low, low + span, (6, 7, levels.count))
    pixels = render_rgb(values, levels)
    np.testing.assert_array_equal(render_rgb(convert_to_input(pixels, levels), levels), pixels)


@pytest.fixture(scope="module")
def wide_network():
    """Its weights, not its graph, dominate the size of an export."""
    keras.utils.set_random_seed(0)
    return build_resnet_pyramid(3, RESNET, filters=128)


@pytest.mark.parametrize("format_name", ["onnx", "litert"])
def test_int8_is_smaller_and_nearly_the_same(wide_network, tmp_path, format_name):
    codec, image = MaskCodec(make_class_table(), make_settings()), make_scene(1)[0]
    writer = FORMATS[format_name](wide_network, codec, image.shape[:2], {})
    float_path, int8_path = tmp_path / "float32", tmp_path / "int8"
    writer.write(float_path)
    writer.write(int8_path, [make_scene(seed, codec.settings.input_size)[0] for seed in range(4)])
    expected, actual = (writer.open(p)(image[None])["confidence"] for p in (float_path, int8_path))
    assert 0 < np.abs(expected - actual).mean() < 0.05
    assert int8_path.stat().st_size < 0.6 * float_path.stat().st_size


def test_int8_is_scored_and_is_rejected_if_the_score_drops(
    finished_run, tmp_path, monkeypatch, capsys
):
    omni_tf.export(run=finished_run, out=tmp_path / "model.onnx", int8=True)
    assert re.search(r"int8 +[\d.]+ mIoU on 2 val images", capsys.readouterr().out)
    monkeypatch.setattr("omni_tf.exporting.export.MAX_INT8_LOSS", -1)
    with pytest.raises(UserError, match="int8 loses"):
        omni_tf.export(run=finished_run, out=tmp_path / "lossy.onnx", int8=True)
    assert not list(tmp_path.glob("*lossy*"))


def test_an_export_that_mismatches_keras_is_not_written(finished_run, tmp_path, monkeypatch):
    def serve_mirrored(*args, original=graph.compute_mask_outputs):
        return {key: value[:, ::-1] for key, value in original(*args).items()}

    monkeypatch.setattr(graph, "compute_mask_outputs", serve_mirrored)
    with pytest.raises(UserError, match="nothing was written"):
        omni_tf.export(run=finished_run, out=tmp_path / "model")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(UserError, match="directory with other files"):
        omni_tf.export(run=finished_run, out=finished_run, overwrite=True)
