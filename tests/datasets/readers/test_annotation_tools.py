"""The files of labelme, CVAT, YOLO and nnU-Net are decoded to the expected masks."""

import base64
import io
import json

import numpy as np
import pytest
from dataset_helpers import make_object_mask
from helpers import load_split, make_scene, save_image
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask
from reader_helpers import write_text

from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.readers.shapes import encode_patch
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError

SPLITS = {0: "train", 1: "train", 2: "train", 3: "val"}
NAMES = ["background", "leaf", "stone"]


def get_corners(seed, label):
    (top, left), (bottom, right) = np.argwhere(make_object_mask(seed) == label)[[0, -1]].tolist()
    return [(left, top), (right + 1, top), (right + 1, bottom + 1), (left, bottom + 1)]


def get_inclusive_corners(seed, label):
    """labelme and YOLO include the pixels on a polygon's boundary."""
    return (np.array(get_corners(seed, label)) - [(0, 0), (1, 0), (1, 1), (0, 1)]).tolist()


def write_labelme(root):
    for seed, split in SPLITS.items():
        save_image(root / f"{split}/photos/{seed}.jpg", make_scene(seed)[0])
        stone = get_inclusive_corners(seed, 2)
        mask_size = (np.subtract(stone[2], stone[0]) + 1).tolist()
        Image.new("1", mask_size, 1).save(png := io.BytesIO(), "PNG")
        shape_type = ["polygon", "rectangle", "mask", "polygon"][seed]
        shapes = [
            {
                "label": "stone",
                "points": stone if shape_type == "polygon" else stone[::2],
                "shape_type": shape_type,
            },
            {"label": "leaf", "points": get_inclusive_corners(seed, 1)},
        ]
        shapes[0]["mask"] = base64.b64encode(png.getvalue()).decode()
        document = {"shapes": shapes, "imagePath": f"..\\photos\\{seed}.jpg"}
        write_json(root / f"{split}/json/{seed}.json", document)


def write_cvat(root):
    images = ""
    for seed, split in SPLITS.items():
        save_image(root / f"images/{seed}.jpg", make_scene(seed)[0])
        points = ";".join(f"{x},{y}" for x, y in get_corners(seed, 1))
        (left, top), _, (right, bottom), _ = get_corners(seed, 2)
        width, height = right - left, bottom - top
        images += (
            f'<image name="{seed}.jpg" subset="{split}" width="48" height="32"><tag label="day"/>'
            f'<polygon label="leaf" z_order="2" points="{points}"/>'
            '<ellipse label="stone" z_order="1" cx="10" cy="14" rx="3" ry="2"/>'
            f'<mask label="stone" rle="0, {width * height}" left="{left}" top="{top}" '
            f'width="{width}" height="{height}"/></image>'
        )
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("day", "leaf", "stone"))
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    write_text(
        root / "annotations.xml", f"<annotations><version>1.1</version>{meta}{images}</annotations>"
    )


def write_yolo(
    root, path_template="{split}/{kind}", settings="val: ../val/images\nnames: [leaf, stone]"
):
    for seed, split in SPLITS.items():
        images, labels = (
            root / path_template.format(split=split, kind=subdirectory, seed=seed)
            for subdirectory in ("images", "labels")
        )
        save_image(images / f"{seed}.jpg", make_scene(seed)[0])
        rows = [
            [n - 1, *np.divide(get_inclusive_corners(seed, n), (48, 32)).ravel()] for n in (1, 2)
        ]
        write_text(labels / f"{seed}.txt", "\r\n".join(" ".join(map(str, row)) for row in rows))
    write_text(root / "data.yaml", settings)


def write_yolo_with_named_directories(root):
    write_yolo(
        root, "{kind}/day{seed}", "val: C:\\set\\images\\day3\nnames:\n  0: leaf\n  1: stone"
    )


def write_nnunet(root):
    for seed, split in SPLITS.items():
        suffix = "Tr" if split == "train" else "Ts"
        save_image(root / f"images{suffix}/case_{seed}_0000.png", make_scene(seed)[0])
        save_image(root / f"labels{suffix}/case_{seed}.png", make_object_mask(seed))
    write_json(root / "dataset.json", {"labels": {"stone": 2, "background": 0, "leaf": 1}})


@pytest.mark.parametrize(
    "tool", [write_labelme, write_cvat, write_yolo, write_yolo_with_named_directories, write_nnunet]
)
def test_tool_exports_yield_classes_splits_and_masks(tmp_path, tool):
    tool(tmp_path / "export")
    split = load_split(tmp_path)
    dataset = split.dataset
    assert (split.problems, dataset.classes.names, len(dataset.train)) == ([], NAMES, 3)
    masks = [sample.labels() for sample in split.decoded.get_samples(dataset.labeled_examples)]
    np.testing.assert_array_equal(masks, [make_object_mask(seed) for seed in SPLITS])


@pytest.mark.parametrize(
    ("tool", "name", "text", "message"),
    [
        (write_nnunet, "dataset.json", '{"labels": {"a": 0,}}', "^[^(]*dataset.json is damaged"),
        (write_nnunet, "dataset.json", '{"labels": {"a": 0, "b": Infinity}}', "an integer"),
        (
            write_yolo,
            "train/labels/1.txt",
            "2 0 0 1 0 1 1",
            r"1\.txt, line 1 needs a class from 0 to 1",
        ),
        (write_yolo, "train/labels/1.txt", "0 0 0 40 0 40 20", "from 0 to 1"),
        (write_yolo, "train/labels/1.txt", "0 0 0 1 0 1", "pairs of x and y"),
        (write_yolo, "data.yaml", "names: [a", "not valid YAML"),
        (write_labelme, "val/json/3.json", '{"shapes": []}', r"3\.json .*imagePath"),
        (
            write_cvat,
            "annotations.xml",
            "<annotations><version/><version><",
            "no images with labels",
        ),
        (
            write_cvat,
            "annotations.xml",
            "<annotations><version>1</version><track/></annotations>",
            "CVAT for images",
        ),
        (write_nnunet, "imagesTr/case_0_0001.png", "", "a file for each channel"),
    ],
)
def test_an_invalid_file_is_reported(tmp_path, tool, name, text, message):
    tool(tmp_path)
    write_text(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_yolo_boxes_are_void_and_images_without_a_file_unlabeled(tmp_path):
    write_yolo(tmp_path)
    write_text(tmp_path / "train/labels/0.txt", "0 0.5 0.5 0.5 0.5")
    write_text(tmp_path / "train/labels/1.txt", "")
    (tmp_path / "train/labels/2.txt").unlink()
    split = load_split(tmp_path)
    assert [sample.ground_truth.count_labels()[[0, 255]].tolist() for sample in split.labeled] == [
        [1152, 384],
        [1536, 0],
    ]
    assert [example.name for example in split.dataset.unlabeled] == ["train/images/2.jpg"]


def test_coco_merges_an_image_that_is_listed_twice_and_explains_exif(tmp_path):
    images = [{"id": n, "file_name": f"{n % 2}.jpg", "height": 32, "width": 48} for n in range(3)]
    annotations = [
        {
            "image_id": n,
            "category_id": label,
            "segmentation": [np.ravel(get_corners(0, label)).tolist()],
        }
        for n, label in ((0, 1), (2, 2))
    ]
    categories = [{"id": n, "name": NAMES[n]} for n in (1, 2)]
    file = tmp_path / "train/labels/shapes.json"
    file.parent.mkdir(parents=True)
    file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(tmp_path / "train/0.jpg", make_scene(0)[0])
    save_image(tmp_path / "train/1.jpg", make_scene(1)[0], exif=exif)
    save_image(tmp_path / "val/2.jpg", make_scene(2)[0])
    split = load_split(tmp_path)
    np.testing.assert_array_equal(
        split.decoded.samples["train/0.jpg"].labels(), make_object_mask(0)
    )
    assert "shapes.json" in split.problems[0] and "EXIF" in split.problems[0]
    assert [example.name for example in split.dataset.val] == ["val/2.jpg"]


@given(arrays(bool, (4, 5)), st.integers(-3, 8), st.integers(-3, 6))
def test_a_patch_has_the_run_lengths_of_the_whole_mask(pixels, left, top):
    full_mask = np.zeros((20, 20), np.uint8)
    full_mask[3 + top :, 3 + left :][:4, :5] = pixels
    decoded = coco_mask.decode(coco_mask.frPyObjects(encode_patch(pixels, left, top, (6, 8)), 6, 8))
    np.testing.assert_array_equal(decoded, full_mask[3:9, 3:11])
