"""Nodata, bands, compressions and sidecar files of masks, and the names that pair them."""

import os
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from dataset_helpers import make_object_mask
from helpers import make_scene, save_image
from scipy import ndimage

from omni_tf.datasets.dataset import list_unlabeled_examples
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.loading import decode_examples
from omni_tf.datasets.mask_checks import collect_mask_warnings, find_ambiguities
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.readers.matching import match_masks

CLASS_LIST = "background\nleaf\nstone"
MASKS = np.stack([make_object_mask(seed) for seed in range(4)])
IS_STRIPE = np.broadcast_to(np.arange(48) < 3, (32, 48))
WITH_VOID = np.where(IS_STRIPE, 255, MASKS)


def create_dataset(root, arrays, classes=CLASS_LIST, nodata=None, suffix="tif", **options):
    (root / "masks").mkdir()
    (root / "classes.txt").write_text(classes)
    if nodata is not None:
        options["extratags"] = [(42113, "s", 0, str(nodata))]
    for seed, array in enumerate(arrays):
        save_image(root / f"images/{seed}.png", make_scene(seed)[0])
        path = root / f"masks/{seed}.{suffix}"
        if suffix == "png":
            path.write_bytes(imagecodecs.png_encode(array))
        else:
            tifffile.imwrite(path, array, **options)
    return root


def decode_dataset(root):
    dataset = open_dataset(root)
    decoded = decode_examples(dataset.examples, dataset.classes, Resolution((32, 48)))
    problems = dataset.problems + decoded.problems
    errors = problems or [
        a.message for a in find_ambiguities(decoded, dataset.classes) if a.is_fatal
    ]
    return decoded, " ".join(errors)


def assert_labels(root, expected):
    decoded, errors = decode_dataset(root)
    assert not errors
    np.testing.assert_array_equal([mask() for mask in decoded.masks.values()], expected)
    counts = sum(mask.count_labels() for mask in decoded.masks.values())
    np.testing.assert_array_equal(counts, np.bincount(np.ravel(expected), minlength=256))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int64", "float32", "float64"])
def test_nodata_that_is_a_class_value_remains_that_class(tmp_path, dtype):
    assert_labels(create_dataset(tmp_path, MASKS.astype(dtype), nodata=0), MASKS)


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("uint8", 3),
        ("uint8", 200),
        ("int8", -128),
        ("int16", -9999),
        ("uint16", 9999),
        ("uint32", 2**32 - 1),
        ("float32", "nan"),
        ("float32", "-3.40282e+38"),
    ],
)
@pytest.mark.parametrize("is_binary", [False, True])
def test_other_nodata_is_void(tmp_path, dtype, nodata, is_binary):
    labels = MASKS.clip(0, 1) if is_binary else MASKS
    values = labels * (255 if is_binary and dtype != "int8" else 1)
    arrays = np.where(IS_STRIPE, np.float64(nodata), values).astype(dtype)
    create_dataset(tmp_path, arrays, "background\nleaf" if is_binary else CLASS_LIST, nodata)
    assert_labels(tmp_path, np.where(IS_STRIPE, 255, labels))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_nodata_zero_is_void_if_no_class_has_it(tmp_path, dtype):
    create_dataset(tmp_path, np.where(IS_STRIPE, 0, MASKS + 1).astype(dtype), "a\nb\nc\nd", 0)
    assert "nodata" in decode_dataset(tmp_path)[1]
    (tmp_path / "classes.txt").write_text("1 a\n2 b\n3 c")
    assert_labels(tmp_path, WITH_VOID)


def test_minus_one_is_void(tmp_path):
    assert_labels(create_dataset(tmp_path, np.where(IS_STRIPE, np.int16(-1), MASKS)), WITH_VOID)


@pytest.mark.parametrize("is_sidecar", [False, True])
def test_a_validity_mask_marks_void(tmp_path, is_sidecar):
    create_dataset(tmp_path, MASKS)
    for path in sorted((tmp_path / "masks").iterdir()):
        if is_sidecar:
            tifffile.imwrite(f"{path}.msk", np.uint8(255) * ~IS_STRIPE)
        else:
            tifffile.imwrite(path, ~IS_STRIPE, append=True, subfiletype=4, photometric=4)
    assert_labels(tmp_path, WITH_VOID)


def test_sidecar_files_are_neither_images_nor_masks(tmp_path):
    create_dataset(tmp_path, MASKS)
    for path in sorted(tmp_path.glob("*/*")):
        tifffile.imwrite(f"{path}.ovr", MASKS[0, ::2, ::2])
        for suffix in "wld", "vat.dbf", "qml":
            path.with_name(f"{path.name}.{suffix}").write_text("1")
    assert_labels(tmp_path, MASKS)


@pytest.mark.parametrize("compression", ["lerc", "zstd", "png", "jpeg2000", "jpegxl"])
def test_compressed_tiff_masks(tmp_path, compression):
    assert_labels(create_dataset(tmp_path, MASKS, compression=compression), MASKS)


def test_appended_pages_are_rejected(tmp_path):
    create_dataset(tmp_path, MASKS.astype(np.int32))
    tifffile.imwrite(tmp_path / "masks/0.tif", MASKS[1].astype(np.int32), append=True)
    assert "stack of 2 pages" in decode_dataset(tmp_path)[1]


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("classes", "colors"),
    [
        (CLASS_LIST, [[0] * 3, [1] * 3, [2] * 3]),
        (CLASS_LIST, [[n, n, n, 65535] for n in range(3)]),
        ("0 a\n300 b\n301 c", [[0] * 3, [300] * 3, [301] * 3]),
        ("a 0 0 0\nb 9 0 0\nc 0 8 7", [[0, 0, 0], [9, 0, 0], [0, 8, 7]]),
        ("a 0 0 0\nb 9 0 0\nc 0 8 7", 257 * np.array([[0, 0, 0], [9, 0, 0], [0, 8, 7]])),
    ],
)
def test_16_bit_rgb_masks(tmp_path, suffix, classes, colors):
    assert_labels(create_dataset(tmp_path, np.uint16(colors)[MASKS], classes, suffix=suffix), MASKS)


@pytest.mark.parametrize("class_count", [2, 3, 4, 5])
@pytest.mark.parametrize("first_band", [0, 1])
@pytest.mark.parametrize("layout", ["default", "samples", "pages", "float"])
def test_one_hot_masks(tmp_path, class_count, first_band, layout):
    labels = MASKS.clip(0, class_count - 1)
    arrays = np.eye(class_count, dtype="f" if layout == "float" else "B")[labels][..., first_band:]
    options = {"photometric": "minisblack"} if layout in ("samples", "pages") else {}
    if layout == "float" and arrays.shape[3] in (3, 4):
        options["photometric"] = "rgb"
    if layout == "samples" and arrays.shape[3] > 1:
        options["planarconfig"] = "contig"
    arrays = np.moveaxis(arrays, 3, 1) if layout == "pages" else arrays
    classes = "\n".join(["background", *"abcd"][:class_count])
    assert_labels(create_dataset(tmp_path, arrays, classes, **options), labels)


@pytest.mark.parametrize(("band_count", "active_value"), [(2, 1), (2, 255), (3, 1), (4, 255)])
def test_one_hot_png_masks(tmp_path, band_count, active_value):
    labels = MASKS.clip(0, band_count - 1)
    arrays = active_value * np.eye(band_count, dtype="B")[labels]
    classes = "\n".join(["background", *"abc"][:band_count])
    assert_labels(create_dataset(tmp_path, arrays, classes, suffix="png"), labels)


def test_one_hot_masks_must_match_the_class_list(tmp_path):
    labels = MASKS.clip(0, 1)
    create_dataset(tmp_path, np.eye(2, dtype="B")[1 - labels], "a\nb\nc\nd")
    assert "2 bands" in decode_dataset(tmp_path)[1]
    (tmp_path / "classes.txt").write_text("background\nleaf")
    assert "order of the bands" in decode_dataset(tmp_path)[1]
    (tmp_path / "classes.txt").write_text("1 background\n0 leaf")
    assert_labels(tmp_path, labels)
    tifffile.imwrite(tmp_path / "masks/0.tif", np.stack([labels[0], labels[1]], -1))
    assert "neither colors nor one-hot" in decode_dataset(tmp_path)[1]


@pytest.mark.parametrize("first_name", ["pavement", "background"])
def test_an_eroded_border_of_zeros_needs_an_explicit_class_list(tmp_path, first_name):
    window = (1, 5, 5)
    is_border = ndimage.maximum_filter(MASKS, window) != ndimage.minimum_filter(MASKS, window)
    create_dataset(tmp_path, np.where(is_border, 0, MASKS + 1), f"{first_name}\nb\nc\nd")
    assert "thin border" in decode_dataset(tmp_path)[1]
    (tmp_path / "classes.txt").write_text(f"void\n{first_name}\nb\nc\nd")
    assert_labels(tmp_path, np.where(is_border, 255, MASKS))


def test_unlabeled_is_void_beside_a_background_and_ambiguous_otherwise(tmp_path):
    create_dataset(tmp_path, np.where(IS_STRIPE, 0, MASKS + 1), f"unlabeled\n{CLASS_LIST}")
    assert_labels(tmp_path, WITH_VOID)
    notes = collect_mask_warnings(decode_dataset(tmp_path)[0], open_dataset(tmp_path).classes)
    assert "read as void" in notes[0]
    (tmp_path / "classes.txt").write_text("unlabeled\na\nb\nc")
    assert "Rename it to `void`" in decode_dataset(tmp_path)[1]


def test_an_unknown_heading_is_rejected(tmp_path):
    assert "heading" in decode_dataset(create_dataset(tmp_path, MASKS, f"Klasse\n{CLASS_LIST}"))[1]


def test_voc_masks_are_not_unlabeled_images(tmp_path):
    for directory in (
        "JPEGImages",
        "SegmentationClass",
        "SegmentationClassAug",
        "SegmentationObject",
    ):
        save_image(tmp_path / directory / "a.png", MASKS[0])
    assert [e.name for e in list_unlabeled_examples(tmp_path, "voc")] == ["voc/JPEGImages/a.png"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("area_sat5_wgs84_{}_{}", "geoms_{}_{}"),
        ("img_{}_{}", "mask_{}_{}"),
        ("survey_2020_{}_{}", "geoms_{}_{}"),
        ("sat5_{}_{}", "labels_2020_{}_{}"),
        ("sat5_x{}_y{}", "v2_x{}_y{}"),
    ],
)
def test_files_pair_by_coordinates(image, mask):
    points = [(x, y) for x in ("-20.5", "20.5", "20.05") for y in ("3.1", "-3.1")]
    images = [f"a/{image.format(*point)}.tif" for point in points]
    masks = [f"b/{mask.format(*point)}.tif" for point in points]
    (found,) = match_masks(images[1:], masks)
    assert [match.images for match in found] == [[], *([name] for name in images[1:])]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_file_names_that_are_not_utf8(tmp_path):
    (tmp_path / "classes.txt").write_text("background\nleaf")
    for seed in range(4):
        stem = os.fsdecode(b"bl\xe4tter%d" % seed)
        save_image(tmp_path / f"photos/{stem}.png", make_scene(seed)[0])
        for label in 1, 2:
            save_image(
                tmp_path / f"labels/{stem}_{label}.png", np.uint8(255) * (MASKS[seed] == label)
            )
    assert_labels(tmp_path, MASKS.clip(0, 1))
