"""labelme, CVAT, YOLO, COCO and Supervisely exports are read as the exporting tools read them."""

import base64
import io
import json
import os

import numpy as np
import pytest
from helpers import load_split, make_scene, save_image
from PIL import Image, ImageDraw
from reader_helpers import write_text, write_text_files

from omni_tf.datasets.readers.catalog import SourceOptions, open_dataset
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError

SQUARE = [[10, 10], [20, 10], [20, 20], [10, 20]]
CVAT_SQUARE = '<polygon label="leaf" points="10,10;20,10;20,20;10,20"/>'
YOLO_SQUARE = "0 0.25 0.25 0.5 0.25 0.5 0.5 0.25 0.5"


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def read_first_mask(root):
    return np.asarray(Image.open(open_dataset(root, SourceOptions(lines="objects")).train[0].mask))


def get_names(examples):
    return [example.name for example in examples]


def write_labelme(root, shapes, name="0", **fields):
    save_image(root / f"{name}.png", make_scene(0)[0])
    shapes = [dict(zip(("shape_type", "label", "points", "mask"), s, strict=False)) for s in shapes]
    write_json(root / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.png", **fields})


def write_cvat_xml(root, contents):
    """`contents` has the XML of each image's shapes, by its path below images/."""
    images = ""
    for path, content in contents.items():
        save_image(root / "images" / path, make_scene(0)[0])
        subset, _, name = path.rpartition("/")
        images += f'<image name="{name}" subset="{subset}" width="48" height="32">{content}</image>'
    write_text(root / "annotations.xml", f"<annotations><version>1</version>{images}</annotations>")


def write_yolo(root, files, images=("images/a.png", "images/b.png"), label=YOLO_SQUARE):
    for image in images:
        save_image(root / image, make_scene(0)[0])
        write_text((root / image.replace("images/", "labels/")).with_suffix(".txt"), label)
    write_text_files(root, files)


@pytest.mark.parametrize(
    ("shape_type", "points", "method", "arguments"),
    [
        ("polygon", [[13.7, 12.2], [55, 19.5], [20.5, 30]], "polygon", {}),
        ("oriented_rectangle", [[20, 2], [30, 12], [25, 17], [15, 7]], "polygon", {}),
        ("rectangle", [[30, 20], [12.5, 4]], "rectangle", {"xy": [12.5, 4, 30, 20]}),
        ("circle", [[30, 20], [33, 24]], "ellipse", {"xy": [25, 15, 35, 25]}),
        ("point", [[30, 20]], "ellipse", {"xy": [25, 15, 35, 25]}),
        ("line", [[-2, 3], [40, 25]], "line", {"width": 10}),
        ("linestrip", [[14, 28], [30, 25], [40, 13]], "line", {"width": 10, "joint": "curve"}),
    ],
)
def test_labelme_shapes_match_pillow(tmp_path, shape_type, points, method, arguments):
    write_labelme(tmp_path, [(shape_type, "leaf", points)])
    expected = Image.new("L", (48, 32))
    getattr(ImageDraw.Draw(expected), method)(**{"xy": [*map(tuple, points)], **arguments}, fill=1)
    np.testing.assert_array_equal(read_first_mask(tmp_path), expected)


def test_labelme_paints_in_file_order(tmp_path):
    hidden, ignored = [[11, 11], [12, 12]], [[14, 14], [15, 15]]
    shapes = [("rectangle", "stone", hidden), ("polygon", "leaf", SQUARE)]
    write_labelme(tmp_path, [*shapes, ("rectangle", "__ignore__", ignored)])
    counts = np.bincount(read_first_mask(tmp_path).ravel())
    assert counts[[1, 2, 255]].tolist() == [117, 0, 4]


def test_labelme_mask_origin_is_rounded(tmp_path):
    mask = encode_png(np.ones((10, 10), np.uint8))
    write_labelme(tmp_path, [("mask", "leaf", [[10.7, 10.7], [19.7, 19.7]], mask)])
    assert np.argwhere(read_first_mask(tmp_path))[[0, -1]].tolist() == [[11, 11], [20, 20]]


def test_labelme_embedded_image_with_sorted_keys(tmp_path):
    pixels = make_scene(0, (200, 200))[0]  # encodes to more than the sniffed bytes
    document = {
        "imageData": encode_png(pixels),
        "imagePath": "missing.jpg",
        "shapes": [{"flags": {}, "label": "leaf", "points": SQUARE}],
    }
    for split in "train", "val":
        write_json(tmp_path / split / "a.json", document)
    dataset = open_dataset(tmp_path)
    assert get_names(dataset.train + dataset.val) == ["train/a.png", "val/a.png"]
    np.testing.assert_array_equal(Image.open(dataset.val[0].image), pixels)


def test_labelme_instance_suffixes_are_reported(tmp_path):
    write_labelme(tmp_path, [("polygon", name, SQUARE) for name in ("leaf", "leaf-2")])
    assert "leaf-2" in open_dataset(tmp_path).notes[0]


def test_cvat_paints_by_z_order_then_file_order(tmp_path):
    small = '<polygon label="stone" z_order="{}" points="{x},12;{y},12;{y},14;{x},14"/>'
    shapes = small.format(1, x=11, y=13) + small.format(0, x=15, y=18) + CVAT_SQUARE
    write_cvat_xml(tmp_path, {"a.png": shapes})
    stone = open_dataset(tmp_path).classes.names.index("stone")
    assert (read_first_mask(tmp_path) == stone).sum() == 4


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        ('<box label="a" xtl="25" ytl="14" xbr="45" ybr="18" rotation="90"/>', [[6, 33], [25, 36]]),
        (
            '<cuboid label="a" xtl1="30" ytl1="5" xbl1="30" ybl1="9" xtr1="35" ytr1="5" xbr1="35" '
            'ybr1="9" xtl2="32" ytl2="3" xbl2="32" ybl2="7" xtr2="37" ytr2="3" xbr2="37" '
            'ybr2="7"/>',
            [[3, 30], [8, 36]],
        ),
        (
            '<skeleton label="a"><points label="1" outside="0" points="35,15"/>'
            '<points label="2" outside="1" points="0,0"/></skeleton>',
            [[10, 30], [19, 39]],
        ),
    ],
)
def test_cvat_shapes_without_outline_are_void(tmp_path, element, expected):
    write_cvat_xml(tmp_path, {"a.png": CVAT_SQUARE + element})
    assert np.argwhere(read_first_mask(tmp_path) == 255)[[0, -1]].tolist() == expected


def test_cvat_subsets_may_repeat_a_name(tmp_path):
    write_cvat_xml(tmp_path, {"Train/1.png": CVAT_SQUARE, "Validation/1.png": CVAT_SQUARE})
    dataset = open_dataset(tmp_path)
    assert (dataset.problems, get_names(dataset.val)) == ([], ["images/Validation/1.png"])


def test_yolo_polygon_includes_its_boundary(tmp_path):
    line = "0 0.208333 0.5 0.75 0.5 0.75 0.5 0.208333 0.5"  # 10 / 48 is rounded down
    write_yolo(tmp_path, {"classes.txt": "crack"}, label=line)
    assert np.argwhere(read_first_mask(tmp_path)).tolist() == [[16, x] for x in range(10, 37)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"classes.txt": "leaf", "notes.json": '{"categories": [{"id": 0}]}'}, ["leaf"]),
        ({"data.yaml": "names: [no, on, 01]"}, ["no", "on", "01"]),
        ({"data.yaml": "train: images\nval: images\ntest:\nnc: 1"}, ["class_0"]),
        ({"data.yaml": "names: [leaf]", "._data.yaml": "\0\5", "a-seg.yaml": "nc: 80"}, ["leaf"]),
        ({"data.yaml": "names: [leaf]", "images/images_1.npy": "", "labels.cache": ""}, ["leaf"]),
    ],
)
def test_yolo_class_names_and_extra_files(tmp_path, files, expected):
    write_yolo(tmp_path, files, ["images/a.png", "images/images_1.png"])
    dataset = open_dataset(tmp_path)
    assert dataset.classes.names[1:] == expected
    assert (len(dataset.train), len(dataset.examples), dataset.problems) == (2, 2, [])


@pytest.mark.parametrize(
    "config",
    [
        "path: leaves\ntrain: images/a\nval: images/b",
        "path: C:\\data\\leaves\ntrain: images/a\nvalidation: [images/b]\ntest: null",
        "path: ../datasets/leaves\ntrain: images\nval: second.txt",
        "train: leaves/images/a\nValidation: leaves/images/b\ntest: ../test/images",
    ],
)
def test_yolo_split_keys_are_followed(tmp_path, config):
    files = {"data.yaml": f"{config}\nnames: [leaf]", "leaves/second.txt": "./images/b/1.png"}
    write_yolo(tmp_path, files, ["leaves/images/a/1.png", "leaves/images/b/1.png"])
    dataset = open_dataset(tmp_path)
    assert (dataset.problems, get_names(dataset.val)) == ([], ["leaves/images/b/1.png"])


def test_yolo_unresolved_val_path_is_a_problem(tmp_path):
    config = "train: images/a\nval: images/c\nnames: [leaf]"
    write_yolo(tmp_path, {"data.yaml": config}, ["images/a/1.png", "images/b/2.png"])
    assert "val: images/c" in open_dataset(tmp_path).problems[0]


def write_coco_export(root, annotated, **last_image):
    images = [{"id": n, "file_name": f"{n}.png", "height": 32, "width": 48} for n in range(8)]
    images[-1] |= last_image
    for n in range(8):
        save_image(root / f"images/{n}.png", make_scene(n)[0])
    outline = [np.ravel(SQUARE).tolist()]
    annotations = [
        {"image_id": n, "category_id": 0, "segmentation": outline} for n in range(annotated)
    ]
    categories = [{"id": 0, "name": "leaf"}]
    write_json(
        root / "result.json",
        {"images": images, "annotations": annotations, "categories": categories},
    )


def write_cvat_export(root, annotated):
    write_cvat_xml(root, {f"{n}.png": CVAT_SQUARE * (n < annotated) for n in range(8)})


def write_labelme_export(root, annotated):
    for n in range(8):
        write_labelme(root, [("polygon", "leaf", SQUARE)] * (n < annotated), str(n))


def write_yolo_export(root, annotated):
    files = {f"labels/{n}.txt": "" for n in range(annotated, 8)} | {"classes.txt": "leaf"}
    write_yolo(root, files, [f"images/{n}.png" for n in range(8)])


def write_masks(image_directory, mask_directory, annotated, color, suffix=""):
    for n in range(8):
        mask = np.zeros((32, 48, 3), np.uint8)
        mask[: 4 * (n < annotated)] = color
        save_image(image_directory / f"{n}{suffix}.jpg", make_scene(n)[0])
        save_image(mask_directory / f"{n}{suffix}.png", mask)


def write_cvat_mask_export(root, annotated, suffix=""):
    write_masks(root / "JPEGImages", root / "SegmentationClass", annotated, (9, 200, 9), suffix)
    write_text(root / "labelmap.txt", "background:0,0,0::\nleaf:9,200,9::")
    write_text(root / "ImageSets/Segmentation/default.txt", "0")


def write_supervisely_export(root, annotated):
    write_masks(root / "ds0/img", root / "ds0/masks_machine", annotated, 2)
    write_masks(root / "ds0/img", root / "ds0/masks_human", annotated, 200)
    write_json(root / "obj_class_to_machine_color.json", {"stem": [1, 1, 1], "leaf": [2, 2, 2]})


EXPORT_WRITERS = [
    write_coco_export,
    write_cvat_export,
    write_labelme_export,
    write_yolo_export,
    write_cvat_mask_export,
    write_supervisely_export,
]


@pytest.mark.parametrize("write_export", EXPORT_WRITERS)
def test_many_unannotated_images_require_the_option(tmp_path, write_export):
    write_export(tmp_path, 2)
    with pytest.raises(UserError, match=r"6 of 8 .* --unannotated unlabeled"):
        open_dataset(tmp_path)
    for choice, expected in ("unlabeled", (2, 6)), ("background", (8, 0)):
        dataset = open_dataset(tmp_path, SourceOptions(unannotated=choice))
        assert (len(dataset.labeled_examples), len(dataset.unlabeled)) == expected


@pytest.mark.parametrize("write_export", EXPORT_WRITERS)
def test_a_few_unannotated_images_are_background(tmp_path, write_export):
    write_export(tmp_path, 7)
    assert len(open_dataset(tmp_path).train) == 8
    assert len(open_dataset(tmp_path, SourceOptions(unannotated="unlabeled")).train) == 7


def test_tagged_images_and_erased_suggestions_are_background(tmp_path):
    tagged = {f"{n}.png": '<tag label="healthy"/>' for n in range(7)}
    write_cvat_xml(tmp_path / "tags", tagged | {"7.png": CVAT_SQUARE})
    write_cvat_mask_export(tmp_path / "suggested", 1, "_guess-0123456789")
    assert [len(open_dataset(path).train) for path in tmp_path.iterdir()] == [8, 8]


def test_coco_image_with_null_size_is_unlabeled(tmp_path):
    write_coco_export(tmp_path, 7, height=None, width=None)
    dataset = open_dataset(tmp_path, SourceOptions(unannotated="background"))
    assert get_names(dataset.unlabeled) == ["images/7.png"]


def test_supervisely_machine_masks_are_decoded(tmp_path):
    write_supervisely_export(tmp_path, 8)
    split = load_split(tmp_path)
    assert (split.problems, split.dataset.classes.names) == ([], ["background", "stem", "leaf"])
    assert split.decoded.samples["ds0/img/0.jpg"].ground_truth.count_labels()[2] == 4 * 48


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("a_seg.npy", "", "Cellpose.*--save_png"),
        ("a.xml", "<Annotations><Vertex X='1'/>", r"ASAP\. Rasterize"),
        ("ann/a.json", '{"objects": [{"geometryType": "bitmap"}]}', "Export to COCO mask"),
        ("a.json", json.dumps([{"annotations": [{"type": "polygonlabels"}]}]), "COCO with Images"),
    ],
)
def test_unsupported_formats_name_a_supported_export(tmp_path, name, content, hint):
    save_image(tmp_path / "a.png", make_scene(0)[0])
    write_text(tmp_path / name, content)
    with pytest.raises(UserError, match=hint):
        open_dataset(tmp_path)


def test_file_names_need_not_be_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write_yolo(tmp_path / "yolo", {"classes.txt": "leaf"}, [f"images/{name}.png"])
    write_labelme(tmp_path / "labelme", [("polygon", "leaf", SQUARE)], name)
    assert [open_dataset(path).train[0].image.stem for path in tmp_path.iterdir()] == [name] * 2
