"""Files that are easy to misread are decoded correctly, or rejected with a hint."""

import os
import zipfile

import numpy as np
import pytest
from dataset_helpers import (
    EXPECTED_COUNTS,
    count_class_pixels,
    make_object_mask,
    write_object_dataset,
)
from helpers import CLASSES, get_stems, load_split, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask

import omni_tf
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.readers.class_lists import read_class_list
from omni_tf.datasets.readers.shapes import AnnotatedImage, Shape, rasterize_mask
from omni_tf.runtime.files import get_cache_root, write_json
from omni_tf.runtime.messages import UserError

BINARY_COUNTS = [EXPECTED_COUNTS[0], sum(EXPECTED_COUNTS[1:])]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1 a\n2 b\nvoid", {0: 255, 1: "a", 2: "b"}),
        ("Void\n1: a\n2: b", {0: 255, 1: "a", 2: "b"}),
        ("a 0\nvoid\nb 7", {0: "a", 7: "b"}),
        ("1 a 9 9 9\n2 b 7 7 7\nvoid 0 0 0", {0: 255, 1: "a", 2: "b"}),
        (
            "# parts\na\n#2 bolt\n#10 screw\n## more\nb",
            {0: "a", 1: "#2 bolt", 2: "#10 screw", 3: "b"},
        ),
        ('#parts\n#2024-05-01\na\n"#tag"', {0: "a", 1: "#tag"}),
        ("#10-32 screw\nnut", {0: "#10-32 screw", 1: "nut"}),
        ("0 a\n#1 b\n2 c", {0: "a", 2: "c"}),
        ("a\n2 wheeler\n4 wheeler", {0: "a", 1: "2 wheeler", 2: "4 wheeler"}),
    ],
)
def test_class_lists(tmp_path, text, values):
    (tmp_path / "classes.txt").write_text(text)
    table = read_class_list(tmp_path / "classes.txt")
    actual = {v: n if n == 255 else table.names[n] for v, n in table.by_value.items() if v != 255}
    assert actual == values


@pytest.mark.parametrize(
    ("text", "message"),
    [("2 a\n1 b\n3 c\nother", "not 'other'"), ("a\n#tag\nb", "a class or a comment")],
)
def test_an_ambiguous_class_list_is_rejected(tmp_path, text, message):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_list(tmp_path / "classes.txt")


def test_a_listed_name_may_start_with_a_hash(data):
    for subdirectory in "images", "masks":
        (data / f"train/{subdirectory}/1.png").rename(data / f"train/{subdirectory}/#1.png")
    (data / "list.txt").write_text("#1.png\n#2.png\n#train/images/3.png\n4")
    assert get_stems(load_split(data, "list.txt").labeled) == ["#1", "4"]


@pytest.mark.parametrize(("mode", "max_value"), [("L", 255), ("L", 1), ("1", 255)])
def test_a_min_is_white_tiff_mask_decodes_to_its_stored_values(tmp_path, mode, max_value):
    def invert_mask(mask):  # Pillow inverts the values when it saves MinIsWhite
        return Image.fromarray(255 - max_value * mask.clip(0, 1)).convert(mode)

    write_object_dataset(tmp_path, "background\nleaf", invert_mask, "tif", tiffinfo={262: 0})
    with Image.open(tmp_path / "masks/0.tif") as file:
        assert (tmp_path / "masks/0.tif").read_bytes()[file.tag_v2[273][0]] == 0
    assert count_class_pixels(tmp_path) == BINARY_COUNTS


def add_void_row(mask):
    mask = mask + 1
    mask[0] = 0
    return mask


@pytest.mark.parametrize(
    ("classes", "transform"),
    [
        ("background\nleaf\nstone", add_void_row),
        ("background\nleaf\nstone\ntwig", add_void_row),
        ("wall\nleaf\nstone\ntwig", lambda mask: mask + 1),
        ("\n".join("abcdefghijkl"), add_void_row),
    ],
)
def test_masks_that_may_count_from_one_need_an_explicit_class_list(tmp_path, classes, transform):
    write_object_dataset(tmp_path, classes, transform)
    with pytest.raises(UserError, match=r"(?=.*`void`).*first line"):
        count_class_pixels(tmp_path)
    (tmp_path / "classes.txt").write_text(f"void\n{classes}")
    assert count_class_pixels(tmp_path)[1:3] == EXPECTED_COUNTS[1:]
    numbered = "".join(f"{n} {name}\n" for n, name in enumerate([*classes.split(), "last"]))
    (tmp_path / "classes.txt").write_text(numbered)
    assert count_class_pixels(tmp_path)[2:4] == EXPECTED_COUNTS[1:]


@pytest.mark.parametrize("factor", [0.7, 1.5, 4])
def test_masks_resized_with_interpolation_are_rejected(tmp_path, factor):
    def count_after_resizing(names, method):
        def resize_mask(mask):
            rescaled = Image.fromarray(mask).resize((round(48 / factor), round(32 / factor)), 0)
            return rescaled.resize((48, 32), method)

        return count_class_pixels(write_object_dataset(tmp_path, "\n".join(names), resize_mask))

    with pytest.raises(UserError, match=r"band of plant.*nearest neighbor"):
        count_after_resizing(CLASSES, Image.Resampling.BILINEAR)
    assert count_after_resizing(CLASSES, Image.Resampling.NEAREST)
    assert count_after_resizing(["ground", "border", "stone"], Image.Resampling.BILINEAR)


@pytest.mark.parametrize(
    "class_list", ["background 255 255 255\nleaf 0 0 0", "255 background\n0 leaf"]
)
def test_black_objects_on_white_need_an_explicit_class_list(tmp_path, class_list):
    write_object_dataset(tmp_path, "0 background\n1 leaf", lambda mask: np.uint8(255 * (mask == 0)))
    with pytest.raises(UserError, match="`background 255 255 255`"):
        count_class_pixels(tmp_path)
    (tmp_path / "classes.txt").write_text(class_list)
    assert count_class_pixels(tmp_path) == BINARY_COUNTS


@pytest.mark.parametrize(
    ("classes", "mask_offset", "wrong_offset", "message"),
    [
        ("void\na\nb\nc", 1, 0, "count classes from 0"),
        ("a\nb\nc\nd", 0, 1, "count classes from 1"),
        ("1 a\n2 b\n3 c", 1, 0, "count classes from another number"),
    ],
)
def test_predictions_with_a_class_offset_are_rejected(
    tmp_path, classes, mask_offset, wrong_offset, message
):
    def score_predictions(offset):
        for seed in range(4):
            save_image(tmp_path / f"saved/{seed}.png", make_object_mask(seed) + offset)
        metrics = omni_tf.evaluate(
            data=tmp_path, predictions=tmp_path / "saved", run=tmp_path / "r"
        )
        return metrics["models"]["predictions"]["miou"]

    write_object_dataset(tmp_path, classes, lambda mask: mask + mask_offset)
    with pytest.raises(UserError, match=message):
        score_predictions(wrong_offset)
    assert score_predictions(mask_offset) == 1


def write_coco(directory, shapes, ids=(1, 2), categories=(1, 2)):
    for n in range(2):
        save_image(directory / f"{n}.png", make_scene(n)[0])
    images = [
        {"id": i, "file_name": f"{n}.png", "height": 32, "width": 48} for n, i in enumerate(ids)
    ]
    annotations = [
        {"image_id": ids[0], "category_id": 1, "segmentation": shape} for shape in shapes
    ]
    category_entries = [{"id": i, "name": name} for i, name in zip(categories, "ab", strict=True)]
    write_json(
        directory / "labels.json",
        {"images": images, "annotations": annotations, "categories": category_entries},
    )


BOX = [[2, 2, 20, 2, 20, 20, 2, 20]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [BOX], "ids": (1, 1)}, "0.png and 1.png share the id 1"),
        ({"shapes": [BOX], "categories": (1, 1)}, "a and b share the id 1"),
        ({"shapes": [{"size": [32, 48], "counts": [100, 50]}]}, "150 pixels, not 1,536"),
        ({"shapes": [{"size": [32, 48], "counts": [1600, -64]}]}, "run lengths"),
        ({"shapes": [{"size": [32, 48], "counts": "T3b1"}]}, "150 pixels, not 1,536"),
        ({"shapes": [{"size": [32, 48], "counts": "T3b"}]}, "truncated"),
    ],
)
def test_an_invalid_coco_file_is_rejected(tmp_path, options, message):
    write_coco(tmp_path, **options)
    with pytest.raises(UserError, match=rf"labels\.json.*{message}"):
        open_dataset(tmp_path)


@given(arrays(bool, (6, 8)))
def test_run_lengths_are_drawn_as_pycocotools_draws_them(tmp_path_factory, cells):
    mask = np.asfortranarray(cells.repeat(5, 0).repeat(40, 1), np.uint8)
    shape = {"size": mask.shape, "counts": coco_mask.encode(mask)["counts"].decode()}
    file = tmp_path_factory.mktemp("coco") / "mask.png"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coco_mask, "decode", None)  # it would make a whole mask for each shape
        assert not rasterize_mask(
            AnnotatedImage(file, "", mask.shape, [Shape(shape, "a")]), ["", "a"], file
        )
    np.testing.assert_array_equal(Image.open(file), mask)


def test_a_split_word_alone_does_not_make_a_coco_directory_a_split(tmp_path):
    write_coco(tmp_path / "alone/test_tubes", [BOX])
    assert len(open_dataset(tmp_path / "alone").train) == 2
    for name in "train", "test_night":
        write_coco(tmp_path / "split" / name, [BOX])
    assert len(open_dataset(tmp_path / "split").test) == 2
    for name, directory in ("fish", "train"), ("fish_test", "test_night"):
        (tmp_path / "split" / directory).rename(tmp_path / "split" / name)
    assert len(open_dataset(tmp_path / "split").test) == 2


@pytest.mark.parametrize("byte_range", [slice(-900, None), slice(40, 44)])
def test_a_damaged_cache_entry_is_regenerated(data, tmp_path, monkeypatch, byte_range):
    def read_contents():
        samples = load_split(data).labeled
        return [
            (f.read_pixels().tolist(), f.ground_truth().tolist(), f.cache_entry.thumbnail.tolist())
            for f in samples
        ]

    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    original = read_contents()
    for file in get_cache_root().glob("*/*/*"):
        content = bytearray(file.read_bytes())
        content[byte_range] = b"0" * len(content[byte_range])
        file.write_bytes(content)
    assert read_contents() == original


def test_links_to_parents_and_pipes_are_skipped(data, tmp_path):
    expected = omni_tf.check(data=data, run=tmp_path / "run")
    for directory in data / "train/images", data / "unlabeled":
        for name, target in {"up": "..", "top": data, "self": "."}.items():
            (directory / name).symlink_to(target)
        os.mkfifo(directory / "pipe.png")
    for name in "val.txt", "x.json":
        os.mkfifo(data / name)
    assert omni_tf.check(data=data, run=tmp_path / "run") == expected
    save_image(tmp_path / "elsewhere/99.png", make_scene(99)[0])
    (data / "unlabeled/more").symlink_to(tmp_path / "elsewhere")
    assert omni_tf.check(data=data, run=tmp_path / "run")["unlabeled"] == 6
    with pytest.raises(UserError, match="is not a file"):
        omni_tf.predict([data / "unlabeled/pipe.png"], out=tmp_path / "out")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_zips_with_backslashes_are_read_and_damaged_ones_are_reported(tmp_path, method):
    data, file = write_dataset(tmp_path / "data", top=3), tmp_path / "data.zip"
    with zipfile.ZipFile(file, "w", method) as archive:
        for path in sorted(data.rglob("*")):
            name = path.relative_to(tmp_path).as_posix().replace("/", "\\")
            archive.writestr(
                name + "\\" * path.is_dir(), path.read_bytes() if path.is_file() else ""
            )
    assert len(open_dataset(file).train) == 3
    original, error_count = file.read_bytes(), 0
    for start in range(0, len(original), len(original) // 60):
        file.write_bytes(original[:start] + b"\xff" * 24 + original[start + 24 :])
        try:
            open_dataset(file)
        except UserError as error:
            error_count += "data.zip" in str(error)
    assert error_count > 50
