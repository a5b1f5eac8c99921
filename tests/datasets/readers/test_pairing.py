"""Pairing images with masks in unknown layouts, and inferring the masks' encoding."""

import re
import shutil

import numpy as np
import pytest
from dataset_helpers import (
    EXPECTED_COUNTS,
    count_class_pixels,
    make_object_mask,
    write_object_dataset,
)
from helpers import FAST_OPTIONS, load_split, make_scene, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from reader_helpers import write_text

import omni_tf
from omni_tf.datasets.readers.catalog import SourceOptions, open_dataset, open_with_patterns
from omni_tf.datasets.readers.matching import match_masks
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.catalog import get_task

SPLITS = {"train": range(3), "val": [3], "test": [4]}
BINARY_COUNTS = [EXPECTED_COUNTS[0], EXPECTED_COUNTS[1] + EXPECTED_COUNTS[2]]


def to_binary_mask(mask):
    return np.uint8(255 * (mask > 0))


def to_instance_mask(mask, first=1):
    """Return a mask of four instances, by splitting each of the two boxes."""
    return np.uint16(np.where(mask, first + 2 * (mask - 1) + (np.arange(32) > 14)[:, None], 0))


def write_layout(root, image, mask):
    """In the paths, {s} is the split, {n} the seed, and {k} the index within the split."""
    expected = {}
    for split, seeds in SPLITS.items():
        for index, seed in enumerate(seeds):
            placeholders = {"s": split, "S": split.title(), "n": seed, "k": index}
            placeholders["w"] = ["ash", "beech", "cedar", "elm", "fir"][seed]
            paths = (root / image.format(**placeholders), root / mask.format(**placeholders))
            expected[save_image(paths[0], make_scene(seed)[0])] = (
                save_image(paths[1], to_binary_mask(make_object_mask(seed))),
                split,
            )
    return expected


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{s}/images/{k}.jpg", "{s}/labels/{k}.png"),
        ("{S}_images/{k}.jpg", "{S}_masks/{k}.jpg"),
        ("img_dir/{s}/{w}.jpg", "ann_dir/{s}/{w}.png"),
        ("Site {n}/{s}/a/0.png", "Site {n}/{s}/b/0.png"),
        ("{s}/{w}.bmp", "{s}/{w}.png"),
        ("{s}_{k}.bmp", "{s}_{k}_anno.bmp"),
        ("{s}/{n}_sat.jpg", "{s}/{n}_mask.png"),
        ("{s}/{w}_sat.jpg", "{s}/{w}_gt.png"),
        ("{s}/x/img{n}.tif", "{s}/y/mask00{n}.tif"),
        ("{s}/01/t00{k}.tif", "{s}/01_GT/SEG/man_seg00{k}.tif"),
        ("{s}/a/{n}_training.tif", "{s}/b/{n}_manual1.gif"),
        ("{s}/a/{w}.jpg", "{s}/b/mask_{w}.png"),
        ("{s}/a/case_{n}_0000.png", "{s}/b/case_{n}.png"),
        ("ISIC_{S}_Input/ISIC_{n}.jpg", "ISIC_{S}_GroundTruth/ISIC_{n}_segmentation.png"),
        ("{s}/{w}/image.png", "{s}/{w}/label.png"),
        ("{s}/benign ({k}).png", "{s}/benign ({k})_mask.png"),
        ("archive/set/all/{w}.jpg", "archive/set/{s}_gt/{w}.png"),
    ],
)
def test_files_pair_in_any_layout(tmp_path, image, mask):
    expected = write_layout(tmp_path, image, mask)
    split = load_split(tmp_path)
    assert (split.problems, split.dataset.unlabeled) == ([], [])
    actual = {e.image: (e.mask, role) for role in SPLITS for e in getattr(split.dataset, role)}
    assert actual == expected
    np.testing.assert_array_equal(split.val[0].labels(), make_object_mask(3) > 0)


@given(st.sets(st.integers(0, 120), min_size=2), st.sampled_from(["", "_mask", "-gt", "_manual1"]))
def test_a_mask_never_matches_an_image_with_another_number(numbers, suffix):
    images = [f"a/img_{n}.jpg" for n in sorted(numbers)[1:]]
    (matches,) = match_masks(images, [f"b/img_{n}{suffix}.png" for n in sorted(numbers)])
    assert [match.images for match in matches] == [[], *([image] for image in images)]


def test_a_mask_does_not_match_a_same_named_image_from_another_site(tmp_path):
    for site, seeds in ("north", range(3)), ("south", range(4)):
        for seed in seeds:
            save_image(tmp_path / f"{site}/raw/{seed}.png", make_scene(seed)[0])
        for seed in range(4 if site == "north" else 3):
            save_image(tmp_path / f"{site}/gt/{seed}.png", to_binary_mask(make_object_mask(seed)))
    (problem,) = open_dataset(tmp_path).problems
    assert "north/gt/3.png has no image" in problem


def test_overlays_and_saved_predictions_are_neither_images_nor_masks(tmp_path):
    expected = write_layout(tmp_path, "{s}/images/{n}.png", "{s}/gt/{n}.png")
    shutil.copytree(tmp_path / "train/images", tmp_path / "train/drawn")
    shutil.copytree(tmp_path / "train/gt", tmp_path / "outputs")
    (tmp_path / "outputs/predictions.json").write_text("{}")
    save_image(tmp_path / "train/images/0_depth.png", make_scene(7)[0])
    unpaired = save_image(tmp_path / "train/images/9.png", make_scene(9)[0])
    dataset = open_dataset(tmp_path)
    assert {example.image for example in dataset.labeled_examples} == set(expected)
    assert [example.image for example in dataset.unlabeled] == [unpaired]
    assert "train/drawn/0.png" in dataset.notes[0]


@pytest.mark.usefixtures("tiny_network", "untraced")
def test_ambiguous_pairings_raise_and_the_printed_patterns_resolve_them(
    tmp_path, capsys, monkeypatch
):
    data, run = tmp_path / "data", tmp_path / "run"
    write_layout(data, "{s}/images/0{n}_x.tif", "{s}/1st_manual/0{n}_manual1.gif")
    for file in data.glob("*/images/*"):
        save_image(file.parents[1] / f"mask/{file.stem}_mask.gif", to_binary_mask(np.tri(32, 48)))
    with pytest.raises(UserError, match="more than one way") as error:
        open_dataset(data)
    _, images, _, masks, _ = str(error.value).splitlines()[1].split('"')
    omni_tf.train(run=run, data=data, images=images, masks=masks, **FAST_OPTIONS | {"steps": 1})
    assert "00_x.tif with train/1st_manual/00_manual1.gif" in capsys.readouterr().out
    assert omni_tf.evaluate(run=run)["images"] == 1
    assert omni_tf.evaluate(run=run, data=data)["images"] == 1

    # Without --data: a directory, and a list of files as from shell expansion.
    monkeypatch.chdir(tmp_path)
    report = omni_tf.check(images="data/train/images", masks=[*data.glob("train/mask/*")])
    assert report["pixels"]["object"] == 3 * np.tri(32, 48).sum()
    with pytest.raises(UserError, match="matches no"):
        omni_tf.check(data=data, images=images, masks="*/absent/*")
    with pytest.raises(UserError, match="must be given together"):
        omni_tf.check(data=data, images=images)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        (["set/{s}/images/0{n}.tif"], ["set/{s}/1st/0{n}_m1.gif", "set/{s}/2nd/0{n}_m2.gif"]),
        (["a/0{k}_{w}.jpg"], ["manual1/0{k}_{w}.tif", "manual2/0{k}_{w}.tif"]),
        (["Image_0{n}L.jpg"], ["Image_0{n}L_1stHO.png", "Image_0{n}L_2ndHO.png"]),
        (["x [2]/{w}_S1.png", "y/{w}_S2.png"], ["label/{w}_label.png"]),
    ],
)
def test_each_printed_pattern_matches_all_its_files_and_no_others(tmp_path, images, masks):
    expected = [write_layout(tmp_path, image, mask) for image in images for mask in masks]
    with pytest.raises(UserError, match="more than one way") as error:
        open_dataset(tmp_path)
    patterns = re.findall(r'--images "(.+)" --masks "(.+)"', str(error.value))
    pairings = [
        open_with_patterns([tmp_path], [a], [b], SourceOptions()).labeled_examples
        for a, b in patterns
    ]
    assert {frozenset((e.image, e.mask) for e in pairing) for pairing in pairings} == {
        frozenset((image, mask) for image, (mask, _) in pairing.items()) for pairing in expected
    }


def test_disjoint_masks_merge_with_explicit_patterns_and_overlapping_ones_do_not(tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"xray/{seed}.png", make_scene(seed)[0])
        for k, side in (1, "left"), (2, "right"):
            mask = to_binary_mask(make_object_mask(seed) == k)
            save_image(tmp_path / f"gt/{side}/{seed}.png", mask)
    report = omni_tf.check(data=tmp_path, images="xray", masks="gt", run=tmp_path / ".run")
    assert report["pixels"]["object"] == BINARY_COUNTS[1]
    save_image(tmp_path / "gt/left/0.png", to_binary_mask(np.ones((32, 48))))
    with pytest.raises(UserError, match="more than one way"):
        open_with_patterns([tmp_path], ["xray"], ["gt"], SourceOptions())


@pytest.mark.parametrize("mask", ["{}_mask.png", "{}.png"])
def test_a_directory_of_healthy_cases_keeps_its_blank_masks(tmp_path, mask):
    for seed in range(6):
        directory = tmp_path / ("ill" if seed < 3 else "well") / "Imgs"
        save_image(directory / f"{seed}.jpg", make_scene(seed)[0])
        pixels = to_binary_mask(make_object_mask(seed) * (seed < 3))
        save_image(directory / mask.format(seed), pixels)
    assert len(open_dataset(tmp_path).labeled_examples) == 6


@pytest.mark.parametrize("convention", ["annotations", "v1/splits/hand", "abbreviations"])
def test_official_test_images_are_held_out_in_any_split_convention(tmp_path, convention):
    for seed in range(5):
        split = ("X-TR" if seed < 3 else "X-TE") if convention == "abbreviations" else "all"
        save_image(tmp_path / f"{split}/photos/cat_{seed}.jpg", make_scene(seed)[0])
        mask = to_binary_mask(make_object_mask(seed))
        save_image(tmp_path / f"{split}/trimaps/cat_{seed}.png", mask)
    if convention != "abbreviations":
        (tmp_path / convention).mkdir(parents=True)
        (tmp_path / convention / "set_trainval.txt").write_text("cat_0 1\ncat_1 1\ncat_2 1")
        (tmp_path / convention / "set_test.txt").write_text("cat_3 1\ncat_4 1")
    assert [example.image.stem for example in open_dataset(tmp_path).test] == ["cat_3", "cat_4"]


def test_minus_one_beside_zero_is_void(tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"images/{seed}.png", make_scene(seed)[0])
        mask = np.int32(make_object_mask(seed))
        save_image(tmp_path / f"masks/{seed}.tif", np.where(mask == 2, -1, mask))
    (tmp_path / "classes.txt").write_text("class_names,id\ndry,0\nwater,1\nvoid,-1")
    assert count_class_pixels(tmp_path) == EXPECTED_COUNTS[:2]


@pytest.mark.parametrize(
    "mask", ["s{n}/masks/{h}.png", "masks/s{n}/{h}.png", "gt/s{n}_{k}.png", "gt/s{n}_mask_{k}.png"]
)
def test_a_file_for_each_object_is_merged(tmp_path, mask):
    for seed in range(4):
        save_image(tmp_path / f"s{seed}/images/s{seed}.png", make_scene(seed)[0])
        for k, name in (1, "fe"), (2, "b0"):
            pixels = to_binary_mask(make_object_mask(seed) == k)
            save_image(tmp_path / mask.format(n=seed, k=k, h=name), pixels)
    assert count_class_pixels(tmp_path) == BINARY_COUNTS
    for k, name in (1, "fe"), (2, "b0"):
        save_image(tmp_path / mask.format(n=0, k=k, h=name), to_binary_mask(make_object_mask(k)))
    with pytest.raises(UserError, match="more than one way"):  # overlapping, as from two annotators
        count_class_pixels(tmp_path)


def blur_mask(mask):
    return Image.fromarray(to_binary_mask(mask)).filter(ImageFilter.BoxBlur(0.3))


@pytest.mark.parametrize("has_list", [False, True])
@pytest.mark.parametrize(
    ("transform", "suffix", "message"),
    [
        (to_binary_mask, "png", "255 is"),
        (to_binary_mask, "jpg", "soft edges"),
        (lambda mask: np.dstack([to_binary_mask(mask)] * 3), "jpg", "soft edges"),
        (blur_mask, "png", "soft edges"),
        (lambda mask: np.uint8((mask > 0)[..., None] * [128, 0, 0]), "png", "128 0 0 is"),
        (lambda mask: to_instance_mask(mask, 100 * np.count_nonzero(mask)), "tif", "each object"),
    ],
)
def test_masks_of_two_classes_in_any_encoding(
    tmp_path, has_list, transform, suffix, message, capsys
):
    write_object_dataset(tmp_path, "background\nleaf", transform, suffix)
    if not has_list:
        (tmp_path / "classes.txt").unlink()
    assert count_class_pixels(tmp_path) == BINARY_COUNTS
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("classes", "transform"),
    [
        ("a\nb\nc", lambda mask: np.uint8([0, 127, 255])[mask]),
        ("a\nb\nc", lambda mask: 50 * mask),
        ("a\nb\nc", lambda mask: mask + 1),
        (
            "a #000000\nb #0AC81E\nc #804080",
            lambda m: np.uint8([[0] * 3, [10, 200, 30], [128, 64, 128]])[m],
        ),
        (
            "#000000 a\n#0ac81e b\n#A04080 c",
            lambda m: np.uint8([[0] * 3, [10, 200, 30], [160, 64, 128]])[m],
        ),
    ],
)
def test_unambiguous_encodings_are_inferred(tmp_path, classes, transform):
    assert count_class_pixels(write_object_dataset(tmp_path, classes, transform)) == EXPECTED_COUNTS


@pytest.mark.parametrize(
    ("classes", "transform", "suffix", "message"),
    [
        ("a\nb", lambda mask: np.uint8([0, 128, 255])[mask], "png", "128"),
        ("a\nb", lambda mask: np.uint8([0, 128, 255])[mask], "jpg", "JPEG"),
        ("a\nb", lambda mask: mask.clip(0, 1), "jpg", "JPEG"),
        ("a\nb", lambda mask: mask, "png", "label 2"),
        ("a\nb", lambda mask: np.uint8(np.arange(48) // 4 % 6 + 0 * mask), "png", "label"),
        ("a\nb\nc", lambda mask: np.uint8([0, 50, 255])[mask], "png", "50"),
        ("0 a\n1 b\n2 c", lambda mask: mask + 1, "png", "label 3"),
        ("", lambda mask: mask, "png", r"3 values \(0, 1, 2\).*classes.txt"),
        ("", lambda mask: np.uint8(to_instance_mask(mask)), "png", "5 values"),
    ],
)
def test_ambiguous_encodings_are_rejected(tmp_path, classes, transform, suffix, message):
    write_object_dataset(tmp_path, classes, transform, suffix)
    if not classes:
        (tmp_path / "classes.txt").unlink()
    with pytest.raises(UserError, match=message):
        count_class_pixels(tmp_path)


@pytest.mark.parametrize("transform", [to_binary_mask, to_instance_mask])
@pytest.mark.parametrize("outlier", [7, 130])
def test_a_single_outlier_in_one_file_is_rejected(tmp_path, transform, outlier):
    base_transform = transform if transform is to_binary_mask else lambda mask: mask.clip(0, 1)
    write_object_dataset(tmp_path, "a\nb", base_transform)
    mask = transform(make_object_mask(1))
    mask[0, 0] = outlier
    save_image(tmp_path / "masks/1.png", mask)
    with pytest.raises(UserError, match=rf"1\.png .*{outlier}"):
        count_class_pixels(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes/a.txt", "", r"raw/: 2 \.jpg, such as 0\.jpg[\s\S]*--images"),
        ("via.json", '{"a": {"regions": [{"shape_attributes": {}}]}}', "VIA.*COCO"),
        ("ds/ann/0.jpg.json", '{"objects": [{"geometryType": "bitmap"}]}', "Supervisely"),
        ("task-1-annotation-8-by-1-tag-leaf-0.png", "", "Label Studio.*COCO"),
        ("train.csv", "ImageId,EncodedPixels\n0.jpg,1 3 9 2 20 4", "run lengths"),
    ],
)
def test_unreadable_data_is_described(tmp_path, name, text, message):
    for seed in range(2):
        save_image(tmp_path / f"raw/{seed}.jpg", make_scene(seed)[0])
    write_text(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_overlays_leave_the_background_untinted(tmp_path):
    classes = open_dataset(write_object_dataset(tmp_path, "background\nleaf\nstone")).classes
    image, mask = make_scene(0)[0], make_object_mask(0)
    overlay = np.asarray(
        get_task(classes).draw_labels(Image.fromarray(image), mask, mask.shape, 0.5)
    )
    np.testing.assert_array_equal((overlay == image).all(2), mask == 0)
