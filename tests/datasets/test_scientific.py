"""Images with more than 8 bits or with other bands, from the file to the export."""

import imagecodecs
import numpy as np
import onnxruntime
import pytest
import tifffile
from dataset_helpers import (
    EXPECTED_COUNTS,
    RGB,
    count_class_pixels,
    make_object_mask,
    read_with_measured_levels,
    write_object_dataset,
)
from helpers import FAST_OPTIONS, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import omni_tf
from omni_tf.datasets.decoding.bands import compute_levels, render_rgb
from omni_tf.datasets.decoding.images import Resolution, read_image
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.split import measure_levels, split_dataset
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

MULTIBAND = np.dstack([RGB[..., ::-1], RGB[..., :2] // 2]).astype(np.uint16) * 9 + 700


@pytest.mark.parametrize(
    ("values", "options", "bands"),
    [
        (RGB.astype(np.uint16), {}, ()),
        (RGB.astype(np.uint16) * 16 + 9, {"compression": "lzw"}, ()),
        (RGB.astype(np.int16) * 5 - 1000, {"photometric": "rgb"}, ()),
        (RGB * 1e-6 - 3e-5, {"photometric": "rgb"}, ()),
        (np.dstack([RGB, 255 + 0 * RGB[..., 0]]), {}, ()),
        (np.rot90(RGB.astype(np.uint16) * 4), {"extratags": [(274, "H", 1, 6)]}, ()),
        (np.dstack([RGB[..., ::-1], RGB[..., 0]]), {}, (4, 2, 1)),
        (MULTIBAND, {}, (3, 2, 1)),
        (MULTIBAND, {"planarconfig": "contig"}, (3, 2, 1)),
        (np.moveaxis(MULTIBAND, 2, 0), {"planarconfig": "separate"}, (3, 2, 1)),
        (np.moveaxis(MULTIBAND, 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}, (3, 2, 1)),
        (np.moveaxis(MULTIBAND, 2, 0), {}, (3, 2, 1)),
    ],
)
def test_every_tiff_layout_uses_the_full_intensity_range(tmp_path, values, options, bands):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif", bands), RGB)
    if bands:
        with pytest.raises((UserError, ValueError), match="--bands"):
            read_with_measured_levels(tmp_path / "a.tif")


def test_12_bits_in_a_png_keep_their_levels(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB.astype(np.uint16) * 16))
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.png"), RGB)
    grey = save_image(tmp_path / "b.png", RGB[..., 0].astype(np.uint16) * 16)
    np.testing.assert_array_equal(read_with_measured_levels(grey), RGB[..., [0, 0, 0]])
    rgb = save_image(tmp_path / "c.png", RGB)
    np.testing.assert_array_equal(read_with_measured_levels(rgb, (2,)), RGB[..., [1, 1, 1]])


def test_hot_pixels_and_missing_values_do_not_set_the_range(tmp_path):
    values = np.float32(np.tile(RGB[..., 0], (4, 4)))
    values[5, 5], values[6], values[7] = 1e9, np.nan, -9999
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    expected = np.nan_to_num(values).clip(0, 255)
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif")[..., 0], expected)


def test_a_format_2_model_keeps_the_full_range(tmp_path):
    path = save_image(tmp_path / "a.tif", RGB[..., 0].astype(np.uint16) * 16)
    pixels = read_image(path, Resolution(None)).pixels
    np.testing.assert_array_equal(pixels[..., 0], np.rint(RGB[..., 0] * (16 / 257)))


@given(st.floats(1e-4, 1e6), st.floats(-50, 50))
def test_the_unit_of_the_values_does_not_matter(scale, offset):
    values = (RGB + offset) * scale
    np.testing.assert_array_equal(render_rgb(values, compute_levels(iter([values]), ())), RGB)


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.float64])
def test_masks_of_wide_types(tmp_path, dtype):
    write_object_dataset(tmp_path, "a\nb\nc", suffix="tif")
    for seed in range(4):
        tifffile.imwrite(tmp_path / f"masks/{seed}.tif", make_object_mask(seed).astype(dtype))
    assert count_class_pixels(tmp_path) == EXPECTED_COUNTS


def write_tiff_dataset(root, transform):
    for path in write_dataset(root).rglob("*.png"):
        if path.parent.name != "masks":
            tifffile.imwrite(path.with_suffix(".tif"), transform(np.asarray(Image.open(path))))
            path.unlink()
    return root


def test_16_bit_files_that_use_8_bits_decode_like_8_bit_files(data, tmp_path):
    def read_training_pixels(root):
        dataset = open_dataset(root)
        resolution = Resolution((32, 48), levels=measure_levels(dataset.train, ()))
        return [sample.read_pixels() for sample in split_dataset(dataset, resolution).labeled]

    uint16_data = write_tiff_dataset(tmp_path / "uint16", np.uint16)
    np.testing.assert_array_equal(read_training_pixels(uint16_data), read_training_pixels(data))


@pytest.mark.usefixtures("tiny_network")
def test_predict_load_and_exports_apply_the_levels_of_training(tmp_path, capsys):
    def to_multiband(rgb):
        return np.dstack([rgb[..., 0], rgb[..., 0], rgb[..., ::-1]]).astype(np.uint16) * 11 + 900

    data, run = write_tiff_dataset(tmp_path / "data", to_multiband), tmp_path / "run"
    omni_tf.run(run=run, data=data, bands=[5, 4, 3], views=1, **FAST_OPTIONS)
    assert "band 5, 4, 3 of 5" in capsys.readouterr().out
    assert len({model.spec.settings.levels for model in RunDirectory(run).list_models()}) == 1
    with pytest.raises(UserError, match="bands: were 5, 4, 3; are 1"):
        omni_tf.distill(run=run, bands=[1])

    # This image's range differs from the training range, which must apply all the same.
    image = to_multiband(np.tile(make_scene(8)[0][:8, :8], (4, 6, 1)))
    tifffile.imwrite(tmp_path / "new.tif", image)
    (file,) = omni_tf.predict(
        tmp_path / "new.tif", run=run, out=tmp_path / "out", overlays=True
    ).values()
    mask = np.asarray(Image.open(file))
    assert np.mean(mask == make_scene(8)[1][0, 0]) > 0.9
    model = omni_tf.load(run=run)
    np.testing.assert_array_equal(model(image), mask)
    with pytest.raises(UserError, match="training images have 5"):
        model(image[..., :3])
    session = onnxruntime.InferenceSession(
        omni_tf.export(run=run, format="onnx", out=tmp_path / "m.onnx")
    )
    np.testing.assert_array_equal(
        session.run(["labels"], {"image": np.float32([image])})[0][0], mask
    )
    report = omni_tf.check(
        data=[data, run / "to_label.zip"], bands=[5, 4, 3], run=tmp_path / "next"
    )
    assert report["used"]["train"] == 6
