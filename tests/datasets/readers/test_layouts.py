"""Each layout is written as its publisher writes it, and must decode to the same labels."""

import json
import shutil

import numpy as np
import pytest
from dataset_helpers import PALETTE, make_palette_image
from helpers import CLASSES, load_split, make_scene, save_image
from pycocotools import mask as coco_mask
from reader_helpers import write_text_files

from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.runtime.messages import UserError

SPLITS = {"train": [0, 1, 2], "val": [3], "test": [4]}
VOC_PALETTE = np.zeros((256, 3), np.uint8)
VOC_PALETTE[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
CAMVID_COLORS = "0 0 64\tground\n10 200 30\t\tplant\n0 0 0\t\tVoid\n128 64 128\tstone\n"


def make_labels(seed, void=255):
    mask = make_scene(seed)[1]
    if void:
        mask[0] = void
    return mask


def write_layout(root, image, mask, make_mask, text_files=(), split_names=()):
    """In the paths, {s} is the split and {n} the seed."""
    for split, seeds in SPLITS.items():
        for seed in seeds:
            placeholders = {"s": dict(split_names).get(split, split), "n": seed}
            save_image(root / image.format(**placeholders), make_scene(seed)[0])
            if mask:
                save_image(root / mask.format(**placeholders), make_mask(seed))
    write_text_files(root, dict(text_files))


def make_voc_lists(val="val", test="test"):
    return {f"ImageSets/Segmentation/{val}.txt": "3\n", f"ImageSets/Segmentation/{test}.txt": "4\n"}


def make_voc_mask(seed):
    return make_palette_image(make_labels(seed), VOC_PALETTE)


def write_voc(root):
    root /= "VOCdevkit/VOC2012"
    text_files = make_voc_lists() | {"ImageSets/Segmentation/train.txt": "0"}
    write_layout(root, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", make_voc_mask, text_files)
    # SegmentationClassAug adds two masks. For seed 3, SegmentationClass takes precedence.
    for seed in 1, 2, 3:
        save_image(root / f"SegmentationClassAug/{seed}.png", make_labels(seed if seed < 3 else 9))
    for seed in 1, 2:
        (root / f"SegmentationClass/{seed}.png").unlink()
    return ["background", "aeroplane", "bicycle"], 255


def write_cvat(root):
    labelmap = (
        "# label:color_rgb:parts:actions\nground:0,0,0::\nplant:10,200,30::\nstone:128,64,128::"
    )
    text_files = make_voc_lists("Validation", "Test") | {"labelmap.txt": labelmap}
    make_mask = lambda n: PALETTE[make_labels(n, None)]  # noqa: E731
    write_layout(
        root, "JPEGImages/day/{n}.PNG", "SegmentationClass/day/{n}.png", make_mask, text_files
    )
    return CLASSES, None


def write_labelme(root, directory="SegmentationClass"):
    text_files = make_voc_lists() | {"class_names.txt": "_background_\nplant\nstone"}
    text_files["SegmentationClass/0.npy"] = ""
    write_layout(root, "JPEGImages/{n}.jpg", directory + "/{n}.png", make_voc_mask, text_files)
    return ["_background_", "plant", "stone"], 255


def write_legacy_labelme(root):
    return write_labelme(root, "SegmentationClassPNG")


def write_segnet(root):
    write_layout(root, "{s}/{n}.png", "{s}annot/{n}.png", lambda n: make_labels(n, 11))
    return ["sky", "building", "pole"], 255


def make_camvid_mask(seed, colors=((0, 0, 64), (10, 200, 30), (128, 64, 128))):
    return np.uint8([*colors, (0, 0, 0)])[make_labels(seed, 3)]


def write_camvid_colors(root):
    text_files = {"label_colors.txt": CAMVID_COLORS}
    write_layout(root, "{s}/{n}.png", "{s}_labels/{n}_L.png", make_camvid_mask, text_files)
    return CLASSES, 255


def write_camvid_32_without_list(root):
    colors = (64, 128, 64), (192, 0, 128), (0, 128, 192)
    write_layout(root, "{s}/{n}.png", "{s}annot/{n}.png", lambda n: make_camvid_mask(n, colors))
    return ["Animal", "Archway", "Bicyclist"], 255


def write_roboflow(root):
    table = "Pixel Value, Class\n0, background\n1, 0\n2, stone, small"
    text_files = {f"{split}/_classes.csv": table for split in ("train", "valid", "test")}
    stem = "{s}/{n}_jpg.rf.a{n}"
    make_mask = lambda n: make_labels(n, None)  # noqa: E731
    write_layout(root, stem + ".jpg", stem + "_mask.png", make_mask, text_files, {"val": "valid"})
    return ["background", "0", "stone, small"], None


def write_mapillary(root, config="config.json", masks="labels"):
    entries = [{"name": n, "color": [9, 9, 9], "evaluate": n in CLASSES} for n in [*CLASSES, "x"]]
    make_mask = lambda n: make_palette_image(make_labels(n, 3), [(9, 9, 9)] * 4)  # noqa: E731
    splits = {"train": "training", "val": "validation", "test": "testing"}
    text_files = {config: json.dumps({"labels": entries})}
    write_layout(
        root, "{s}/images/{n}.jpg", "{s}/" + masks + "/{n}.png", make_mask, text_files, splits
    )
    return CLASSES, 255


def write_mapillary_v2(root):
    return write_mapillary(root, "config_v2.0.json", "v2.0/labels")


def write_nested_splits(root):
    text_files = {"classes.txt": "\n".join(CLASSES)}
    write_layout(root, "images/{s}/{n}.png", "masks/{s}/{n}.png", make_labels, text_files)
    return CLASSES, 255


def write_nested_split_aliases(root):
    text_files = {"classes.txt": "\n".join(CLASSES)}
    splits = {"train": "bus", "val": "validation", "test": "Test set"}
    write_layout(root, "images/{s}/{n}.png", "masks/{s}/{n}.png", make_labels, text_files, splits)
    return CLASSES, 255


def write_split_aliases(root):
    text_files, splits = {"classes.txt": "\n".join(CLASSES)}, {"val": "eval", "test": "test_set"}
    write_layout(root, "{s}/images/{n}.png", "{s}/masks/{n}.png", make_labels, text_files, splits)
    return CLASSES, 255


def make_coco_document(seeds, has_supercategory=False):
    categories = [{"id": 7, "name": "plant", "supercategory": "things"}, {"id": 9, "name": "stone"}]
    categories += [{"id": 0, "name": "things", "supercategory": "none"}] * has_supercategory
    annotations = []
    for seed in seeds:
        mask = make_labels(seed, None)
        for top, left in np.argwhere(mask[::8, ::8] == 1) * 8:
            corners = np.array([0, 0, 8, 0, 8, 8, 0, 8]) + [left, top] * 4
            shape = [corners.tolist(), [1, 1, 2, 2]]
            annotations.append({"image_id": seed, "category_id": 7, "segmentation": shape})
        stones = np.asfortranarray(np.uint8(mask == 2))
        counts = coco_mask.encode(stones)["counts"].decode()
        if seed % 2:
            edges = np.flatnonzero(np.diff(np.r_[0, stones.ravel("F"), 2]))
            counts = np.diff(np.r_[0, edges]).tolist()
        shape = {"size": [32, 48], "counts": counts}
        annotations.append({"image_id": seed, "category_id": 9, "segmentation": shape})
    images = [{"id": n, "file_name": f"{n}.jpg", "height": 32, "width": 48} for n in seeds]
    return {"images": images, "categories": categories, "annotations": annotations}


def write_coco(
    root,
    image="{s}2017/{n}.jpg",
    file="annotations/instances_{s}2017.json",
    has_supercategory=False,
):
    text_files = {
        file.format(s=s): json.dumps(make_coco_document(n, has_supercategory))
        for s, n in SPLITS.items()
    }
    write_layout(root, image, None, None, text_files)
    return ["background", "plant", "stone"], None


def write_cvat_coco(root):
    return write_coco(root, "images/{s}/{n}.jpg", "annotations/instances_{s}.json")


def write_fiftyone_coco(root):
    (root / "classes.txt").write_text("plant\nstone")
    return write_coco(root, "{s}/data/{n}.jpg", "{s}/labels.json")


def write_single_coco_file(root):
    document = make_coco_document(range(5))
    write_layout(root, "{s}/{n}.jpg", None, None, {"coco.json": json.dumps(document)})
    return ["background", "plant", "stone"], None


def write_roboflow_coco(root):
    return write_coco(root, "{s}/{n}.jpg", "{s}/_annotations.coco.json", has_supercategory=True)


@pytest.mark.parametrize(
    "layout",
    [
        write_voc,
        write_cvat,
        write_labelme,
        write_legacy_labelme,
        write_segnet,
        write_camvid_colors,
        write_camvid_32_without_list,
        write_roboflow,
        write_mapillary,
        write_mapillary_v2,
        write_nested_splits,
        write_nested_split_aliases,
        write_split_aliases,
        write_fiftyone_coco,
        write_single_coco_file,
        write_coco,
        write_cvat_coco,
        write_roboflow_coco,
    ],
)
def test_a_layout_yields_its_classes_splits_and_labels(tmp_path, layout):
    class_names, void = layout(tmp_path)
    split = load_split(tmp_path)
    assert (split.problems, split.dataset.unlabeled) == ([], [])
    assert split.dataset.classes.names[:3] == class_names
    for samples, seeds in zip((split.labeled, split.val, split.test), SPLITS.values(), strict=True):
        actual = [sample.labels() for sample in samples]
        np.testing.assert_array_equal(actual, [make_labels(seed, void) for seed in seeds])


def test_a_published_voc_list_selects_the_labeled_images(tmp_path):
    write_voc(tmp_path / "data")
    (tmp_path / "list.txt").write_text("JPEGImages/2.jpg SegmentationClass/2.png\n")
    split = load_split(tmp_path / "data", tmp_path / "list.txt")
    assert [sample.name for sample in split.labeled] == ["JPEGImages/2.jpg"]


def test_an_export_without_its_images_is_reported_once(tmp_path):
    write_cvat(tmp_path)
    shutil.rmtree(tmp_path / "JPEGImages")
    (problem,) = load_split(tmp_path).problems
    assert "export with the images" in problem


def test_augmented_duplicates_of_a_val_image_do_not_train(tmp_path):
    for seed in range(10):
        stem = tmp_path / f"train/photo{seed // 2}_jpg.rf.a{seed}"
        save_image(stem.with_name(stem.name + ".jpg"), make_scene(seed)[0])
        save_image(stem.with_name(stem.name + "_mask.png"), make_scene(seed)[1])
    (tmp_path / "train/_classes.csv").write_text("0,a\n1,b\n2,c")
    split = load_split(tmp_path)
    train, val = ({s.name.split("_")[0] for s in samples} for samples in (split.labeled, split.val))
    assert len(train | val) == 5
    assert not train & val


def test_coco_paints_small_objects_last_and_edits_invalidate_the_cache(tmp_path):
    document = make_coco_document([0, 1])
    write_layout(tmp_path, "images/{n}.jpg", None, None, {"result.json": json.dumps(document)})
    assert len(open_dataset(tmp_path).unlabeled) == 3
    full_polygon = {"image_id": 0, "category_id": 9, "segmentation": [[0, 0, 48, 0, 48, 32, 0, 32]]}
    box = {"image_id": 1, "category_id": 9, "bbox": [0, 0, 48, 32]}
    document["annotations"] += [full_polygon, box]
    (tmp_path / "result.json").write_text(json.dumps(document))
    first, second, *_ = load_split(tmp_path).decoded.samples.values()
    np.testing.assert_array_equal(first.labels(), np.where(make_labels(0, None) == 1, 1, 2))
    np.testing.assert_array_equal(
        second.ground_truth.read_full_size(),
        np.where(make_labels(1, None), make_labels(1, None), 255),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": {"size": [3, 3], "counts": [9]}}, r"0.jpg .* size is \[3, 3\]"),
        ({"segmentation": {"size": [32, 48], "counts": [0, 10**6]}}, "0.jpg .* cannot be drawn"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "far outside"),
        ({"image_id": 77}, "missing image ids 77"),
        ({"category_id": 5}, "not valid COCO JSON"),
    ],
)
def test_an_invalid_coco_annotation_is_reported(tmp_path, change, message):
    document = make_coco_document([0, 1])
    document["annotations"][0] |= change
    write_layout(tmp_path, "{n}.jpg", None, None, {"coco.json": json.dumps(document)})
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)
