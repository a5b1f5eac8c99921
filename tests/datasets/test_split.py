"""Splitting a data set into labeled, unlabeled and held-out samples."""

import shutil

import numpy as np
import pytest
from helpers import CLASSES, get_stems, load_split, make_scene, save_image, write_dataset
from PIL import Image, ImageOps

from omni_tf.datasets.readers.demo import directories
from omni_tf.datasets.readers.demo.street import draw_street
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.messages import UserError


def test_a_count_or_fraction_selects_nested_subsets_and_the_rest_are_unlabeled(data):
    two, half = load_split(data, 2), load_split(data, "0.5")
    assert set(get_stems(two.labeled)) < set(get_stems(half.labeled))
    counts = [len(load_split(data, value).labeled) for value in ("1", "1.0", "1/3", 0.5)]
    assert counts == [1, 6, 2, 3]
    unlabeled = load_unlabeled_pool(two).samples
    assert len(unlabeled) == 4 + 5
    assert not any(
        sample.ground_truth or sample.labels or sample.example.mask for sample in unlabeled
    )


@pytest.mark.parametrize(
    "text",
    [
        "1\n4\n",
        "\ufeff1.png\r\n\r\n4.PNG \r\n",
        '# chosen\n"1.jpg"\n4\n4',
        "train/images/1.png train/masks/1.png\n/elsewhere/train/images/4.png\tx",
        "train\\images\\1.png,\n4;",
    ],
)
def test_a_list_is_parsed_in_common_formats(data, text):
    (data / "list.txt").write_bytes(text.encode())
    assert get_stems(load_split(data, "list.txt").labeled) == ["1", "4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("1\nnope", "line 2: 'nope' matches no image"), ("6", "held out"), ("\n", "lists no images")],
)
def test_an_invalid_list_is_rejected(data, text, message):
    (data / "list.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        load_split(data, data / "list.txt")


@pytest.mark.parametrize("value", ["0", "-3", "1.5", "7", "missing.txt"])
def test_an_invalid_count_or_fraction_is_rejected(data, value):
    with pytest.raises(UserError, match="--labeled"):
        load_split(data, value)


def test_without_val_a_stable_fraction_is_held_out(tmp_path):
    root = write_dataset(tmp_path / "flat", top=10)
    split = load_split(root)
    assert (len(split.labeled), len(split.val)) == (8, 2)
    moved = shutil.copytree(root, tmp_path / "moved")
    assert get_stems(load_split(moved, 3).val) == get_stems(split.val)
    pool = load_unlabeled_pool(load_split(root, 3))
    assert set(get_stems(split.val)).isdisjoint(get_stems(pool.samples))
    (root / "list.txt").write_text("\n".join(get_stems(split.val)))
    assert get_stems(load_split(root, "list.txt").labeled) == get_stems(split.val)


DUPLICATE_TRANSFORMS = {
    "same.png": lambda image: image,
    "jpeg.jpg": lambda image: image,
    "smaller.jpg": lambda image: image.resize((96, 64)),
    "larger.png": lambda image: image.resize((500, 333), Image.Resampling.NEAREST),
    "mirrored.png": ImageOps.mirror,
}


@pytest.mark.parametrize("size", [(32, 48), (128, 192)])
def test_duplicates_of_held_out_images_never_train(tmp_path, size):
    root, extra = tmp_path / "data", tmp_path / "extra"
    streets = [draw_street(seed) for seed in range(8)]
    for seed, split in enumerate(["val", "val", "test", "test", "train", "train"]):
        save_image(root / split / "images" / f"{seed}.png", streets[seed][0])
        save_image(root / split / "masks" / f"{seed}.png", streets[seed][1])
    (root / "test/masks/3.png").unlink()  # still held out
    (root / "classes.txt").write_text("\n".join("abcdefgh"))
    for seed in range(4):
        for name, transform in DUPLICATE_TRANSFORMS.items():
            duplicate = transform(streets[seed][0])
            for directory in extra, root / "unlabeled", root / "train/images":
                save_image(directory / f"{seed}-{name}", duplicate)
            mask = streets[seed][1].resize(duplicate.size, Image.Resampling.NEAREST)
            save_image((root / "train/masks" / f"{seed}-{name}").with_suffix(".png"), mask)
    save_image(extra / "6.png", streets[6][0])
    save_image(root / "unlabeled/7.png", streets[7][0])

    split = load_split(root, size=size)
    assert get_stems(split.labeled) == ["4", "5"]
    assert get_stems(load_unlabeled_pool(split, [extra, root]).samples) == ["7", "6"]
    assert "Skipped 20 training images" in split.notes[0]


def test_a_duplicate_of_a_selected_val_image_does_not_train(tmp_path):
    root = write_dataset(tmp_path, top=5)
    for subdirectory in "images", "masks":
        for seed in range(5):
            shutil.copy(
                root / subdirectory / f"{seed}.png", root / subdirectory / f"copy of {seed}.png"
            )
    split = load_split(root)
    assert not {sample.digest for sample in split.val} & {sample.digest for sample in split.labeled}


def test_images_from_a_fixed_camera_are_not_flagged_as_duplicates(tmp_path):
    background, mask = make_scene(0, (128, 192))
    for index, split in enumerate(["val"] * 3 + ["train"] * 6):
        image = background.copy()
        image[50:54, 20 * index : 20 * index + 4] = 255
        save_image(tmp_path / split / "images" / f"{index}.png", image)
        save_image(tmp_path / split / "masks" / f"{index}.png", mask)
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    shutil.copy(tmp_path / "val/images/0.png", tmp_path / "train/images/3.png")
    assert get_stems(load_split(tmp_path).labeled) == ["4", "5", "6", "7", "8"]


def test_an_empty_unlabeled_directory_is_rejected(data, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"--unlabeled .*empty"):
        load_unlabeled_pool(load_split(data), [tmp_path / "empty"])


def test_the_demo_is_varied_and_repeatable(monkeypatch, tmp_path):
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path))
    monkeypatch.setattr(directories, "SPLIT_SIZES", {"train": 10, "val": 2, "test": 2})
    split = load_split("demo")
    assert (len(split.labeled), len(split.val), split.problems) == (10, 2, [])
    assert sum(sample.ground_truth.count_labels() for sample in split.labeled)[:8].all()
    assert np.ptp([sample.read_pixels().mean() for sample in split.labeled]) > 40
    np.testing.assert_array_equal(draw_street(0)[0], Image.open(split.labeled[0].example.image))
