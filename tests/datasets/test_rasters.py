"""Image files with nodata, several pages, unusual compressions or more than 8 bits."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from dataset_helpers import RGB, read_with_measured_levels
from PIL import Image

from omni_tf.config.settings import Levels
from omni_tf.datasets.decoding.bands import compute_levels
from omni_tf.datasets.decoding.images import (
    Resolution,
    apply_exif_orientation,
    decode_file,
    read_image,
    read_values,
)
from omni_tf.datasets.decoding.mixed_depths import align_with_8_bit_images

GREY = RGB[..., 0]
LEFT_COLUMNS = np.tile(np.arange(48) < 8, (32, 1))


def read_for_8_bit_run(path):
    return read_image(path, Resolution(None, levels=Levels())).pixels


@pytest.mark.parametrize("divisor", [1, 5])
@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257])
def test_an_8_bit_run_preserves_the_brightness_of_any_bit_depth(tmp_path, factor, divisor):
    expected = RGB // divisor  # dark images must stay dark
    if factor == 4:
        expected = RGB // min(divisor, 3)  # below 256, it would be an 8-bit image
    tifffile.imwrite(tmp_path / "a.tif", expected.astype(np.uint16) * factor)
    np.testing.assert_allclose(read_for_8_bit_run(tmp_path / "a.tif"), expected, atol=factor == 256)


@pytest.mark.parametrize(
    ("divisor", "options"),
    [(1, {}), (8, {"bitspersample": 12}), (8, {"extratags": [(281, "H", 1, 4095)]})],
)
def test_12_bit_sensor_data_has_an_inferred_or_declared_depth(tmp_path, divisor, options):
    values = (GREY // divisor).astype(np.uint16) * 16 + RGB[..., 1] % 16
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    np.testing.assert_array_equal(read_for_8_bit_run(tmp_path / "a.tif")[..., 0], GREY // divisor)


@pytest.mark.parametrize("is_stretched", [False, True])
def test_high_bit_depth_images_match_the_8_bit_images_that_they_are_mixed_with(
    tmp_path, is_stretched
):
    dim = RGB // 2 + 20
    paths, expected = [tmp_path / "a.tif", tmp_path / "b.png"], RGB if is_stretched else dim
    tifffile.imwrite(paths[0], dim.astype(np.uint16) * 16)
    Image.fromarray(expected).save(paths[1])
    levels = align_with_8_bit_images(
        compute_levels(iter([read_values(paths[0], False)]), ()), paths
    )
    pixels = read_image(paths[0], Resolution(None, levels=levels)).pixels
    np.testing.assert_allclose(pixels, np.int16(expected), atol=1)


@pytest.mark.parametrize("factor", [16, 1 / 4096])
def test_an_image_in_other_units_than_the_16_bit_training_images_is_rejected(tmp_path, factor):
    levels, values = Levels(ranges=((320.0, 2400.0),), count=1), (GREY // 2 + 20) * np.float32(16)
    tifffile.imwrite(tmp_path / "a.tif", values)
    decode_file(tmp_path / "a.tif", levels, validate_range=True)
    tifffile.imwrite(tmp_path / "a.tif", values * factor)
    with pytest.raises(ValueError, match="training images from 320 to 2400"):
        decode_file(tmp_path / "a.tif", levels, validate_range=True)


def test_a_dark_image_within_the_training_range_is_accepted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(GREY // 8 / 255))
    image, *_ = decode_file(tmp_path / "a.tif", Levels(ranges=((0.0, 1.0),)), validate_range=True)
    np.testing.assert_array_equal(np.asarray(image)[..., 0], GREY // 8)


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("u1", 255), ("u2", 65535), ("i2", -9999), ("f4", -3.4e38), ("f4", np.nan)],
)
@pytest.mark.parametrize("ranges", [(), ((0.0, 255.0),)])
def test_nodata_is_black_and_masked_for_every_data_type(tmp_path, dtype, nodata, ranges):
    expected = np.where(LEFT_COLUMNS[..., None], 0, np.minimum(RGB, [255, 254, 254]))
    values = np.where(LEFT_COLUMNS[..., None], nodata, expected).astype(dtype)
    tags = [(42113, "s", 0, str(nodata))]
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extratags=tags)
    image, _, nodata_mask = decode_file(tmp_path / "a.tif", Levels(ranges=ranges))
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(nodata_mask, LEFT_COLUMNS)


@pytest.mark.parametrize("is_sidecar", [False, True])
@pytest.mark.parametrize("values", [RGB, GREY, RGB.astype(np.uint16) * 257])
def test_a_validity_mask_marks_nodata_and_is_not_a_page(tmp_path, values, is_sidecar):
    path = tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as writer:
        writer.write(values, metadata=None)
        if not is_sidecar:
            writer.write(~LEFT_COLUMNS, photometric=4, subfiletype=4, metadata=None)
        writer.write(values[::2, ::2], subfiletype=1, metadata=None)
    if is_sidecar:
        tifffile.imwrite(tmp_path / "a.tif.msk", np.uint8(~LEFT_COLUMNS) * 255)
    image, _, nodata_mask = decode_file(path, Levels())
    np.testing.assert_array_equal(nodata_mask, LEFT_COLUMNS)
    np.testing.assert_array_equal(np.asarray(image)[..., 0], GREY * ~LEFT_COLUMNS)
    with Image.open(path) as file:
        assert apply_exif_orientation(file).size == (48, 32)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_appended_pages_are_a_stack(tmp_path, dtype):
    for band in range(3):
        tifffile.imwrite(tmp_path / "a.tif", RGB[..., band].astype(dtype), append=True)
        tifffile.imwrite(tmp_path / "a.tif", GREY[::4, ::4], append=True)  # a thumbnail
    with pytest.raises(ValueError, match=r"stack of 3 pages.*--bands"):
        read_with_measured_levels(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif", (1, 2, 3)), RGB)


@pytest.mark.parametrize("suffix", ["png", "gif", "webp"])
def test_an_animation_is_rejected(tmp_path, suffix):
    first, second = Image.fromarray(RGB), Image.fromarray(~RGB)
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match="stack of 2 frames"):
        read_for_8_bit_run(path)


def test_previews_are_not_frames(tmp_path):
    image = Image.fromarray(RGB)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image])
    assert read_for_8_bit_run(tmp_path / "a.jpg").shape == RGB.shape
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::3, ::5], subfiletype=1)
        writer.write(RGB)
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif"), RGB)


def test_each_file_of_an_ome_series_is_a_separate_image(tmp_path):
    tiff_data = "".join(
        f'<TiffData FirstT="{n}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{n}.ome.tif">urn:uuid:{n}</UUID></TiffData>'
        for n in range(2)
    )
    for n in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{n}"><Image ID="Image:0"><Pixels '
            'Type="uint16" DimensionOrder="XYCZT" SizeX="48" SizeY="32" SizeC="1" SizeZ="1" '
            f'SizeT="2"><Channel SamplesPerPixel="1"/>{tiff_data}</Pixels></Image></OME>'
        )
        values = RGB[..., n].astype(np.uint16) * 16
        tifffile.imwrite(tmp_path / f"{n}.ome.tif", values, description=xml, metadata=None)
    for bands in (), (1,):
        pixels = read_with_measured_levels(tmp_path / "1.ome.tif", bands)
        np.testing.assert_array_equal(pixels[..., 0], RGB[..., 1])


@pytest.mark.parametrize("codecformat", ["jp2", "j2k"])
def test_jpeg_2000_keeps_16_bits(tmp_path, codecformat):
    content = imagecodecs.jpeg2k_encode(RGB.astype(np.uint16) * 16, 0, codecformat=codecformat)
    (path := tmp_path / f"a.{codecformat}").write_bytes(content)
    np.testing.assert_array_equal(read_with_measured_levels(path), RGB)
    np.testing.assert_array_equal(read_for_8_bit_run(path), RGB)


@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 16, np.float32(GREY / 255)])
def test_the_lowest_value_of_a_min_is_white_tiff_is_white(tmp_path, values):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    for read in read_with_measured_levels, read_for_8_bit_run:
        np.testing.assert_array_equal(read(tmp_path / "a.tif")[..., 0], ~GREY)


@pytest.mark.parametrize(
    "compression", ["jpegxl", "jpeg2000", "lerc", "png", "webp", "zstd", "lzma", "lzw"]
)
def test_compressions_that_imagecodecs_reads(tmp_path, compression):
    options = {"compressionargs": {"lossless": True}} if compression in ("jpegxl", "webp") else {}
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression=compression, **options)
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif"), RGB)


def test_a_palette_applies_with_any_compression(tmp_path):
    palette = RGB[2:].reshape(-1, 3)[:256]
    colormap = palette.T.astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", GREY, compression="lerc", colormap=colormap)
    np.testing.assert_array_equal(read_with_measured_levels(tmp_path / "a.tif"), palette[GREY])
