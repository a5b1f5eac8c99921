"""Decoding images, masks and class lists in their common formats."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from dataset_helpers import PALETTE, make_palette_image
from helpers import CLASSES, get_stems, load_split, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from omni_tf.datasets.decoding import images
from omni_tf.datasets.decoding.images import Resolution, read_image
from omni_tf.datasets.readers.class_lists import read_class_list
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.messages import UserError

COLORED_CLASSES = "ground 0 0 0\nplant 10 200 30\nstone 128 64 128"


def optimize_palette(colors):
    """Return an image whose palette has only the used colors, as a PNG optimizer writes it."""
    used, indices = np.unique(255 - colors.reshape(-1, 3), axis=0, return_inverse=True)
    return make_palette_image(np.uint8(indices.reshape(colors.shape[:2])), 255 - used)


MASK_ENCODERS = {
    "grey": lambda m: m,
    "palette": lambda m: make_palette_image(
        m, np.random.default_rng(0).integers(256, size=(256, 3))
    ),
    "grey with alpha": lambda m: Image.fromarray(m).convert("LA"),
    "grey as RGB": lambda m: np.dstack([m] * 3),
    "16 bits": lambda m: m.astype(np.uint16),
    "optimized grey": lambda m: optimize_palette(np.dstack([m] * 3)),
    "color": lambda m: PALETTE[m],
    "color with alpha": lambda m: Image.fromarray(PALETTE[m]).convert("RGBA"),
    "optimized color": lambda m: optimize_palette(PALETTE[m]),
}


def rewrite_masks(root, encoding, make_labels):
    for path in root.glob("*/masks/*"):
        save_image(path, encoding(make_labels(int(path.stem))))


def assert_decoded_labels(root, make_labels):
    split = load_split(root)
    assert split.problems == []
    assert len(split.labeled) == 6
    for sample, seed in zip(split.labeled, get_stems(split.labeled), strict=True):
        np.testing.assert_array_equal(sample.labels(), make_labels(int(seed)))
        np.testing.assert_array_equal(sample.ground_truth.read_full_size(), make_labels(int(seed)))


def make_void_mask(seed):
    mask = make_scene(seed)[1]
    mask[:2] = 255
    return mask


@pytest.mark.parametrize("encoding", MASK_ENCODERS)
@pytest.mark.parametrize("colored", [False, True])
def test_every_mask_encoding_decodes_to_the_same_labels(data, encoding, colored):
    if colored:
        (data / "classes.txt").write_text(COLORED_CLASSES)
    rewrite_masks(data, MASK_ENCODERS[encoding], make_void_mask)
    if colored or "color" not in encoding:
        assert_decoded_labels(data, make_void_mask)
    elif encoding != "optimized color":  # which is a valid palette mask
        assert "`name R G B`" in load_split(data).problems[0]


@pytest.mark.parametrize("classes", ["ground\nplant", "ground 0 0 0\nplant 255 0 0"])
@pytest.mark.parametrize(
    "encoding",
    [lambda m: m, lambda m: 255 * m, lambda m: m > 0, lambda m: np.dstack([255 * m] * 3)],
)
def test_two_classes_may_be_black_and_white(data, classes, encoding):
    def make_labels(seed):
        return make_scene(seed)[1] % 2 * (seed != 0)

    (data / "classes.txt").write_text(classes)
    rewrite_masks(data, encoding, make_labels)
    assert_decoded_labels(data, make_labels)


def test_255_is_void_in_every_mask_if_any_mask_has_a_1(data):
    def make_labels(seed):
        labels = make_scene(seed)[1] % 2 * (seed > 3)
        return np.where(make_void_mask(seed) == 255, 255, labels).astype("u1")

    (data / "classes.txt").write_text("ground\nplant")
    rewrite_masks(data, lambda m: m, make_labels)
    assert_decoded_labels(data, make_labels)


def test_black_is_the_background_wherever_it_is_listed(data):
    (data / "classes.txt").write_text("crack\nbackground")
    rewrite_masks(data, lambda m: np.uint16(m) * 65535, lambda seed: make_scene(seed)[1] % 2)
    assert_decoded_labels(data, lambda seed: 1 - make_scene(seed)[1] % 2)


def test_palettes_that_differ_between_masks_are_not_read_as_indices(data):
    rewrite_masks(
        data, MASK_ENCODERS["optimized color"], lambda seed: make_scene(seed)[1] % (2 + seed % 2)
    )
    assert "different palette indices" in load_split(data).problems[0]


def test_transparent_masks_and_stacks_of_pages_are_rejected(data):
    layer = np.full((32, 48, 4), 255, np.uint8)
    layer[..., 3] *= make_scene(0)[1] == 1
    save_image(data / "train/masks/0.png", layer)
    (data / "train/images/1.png").unlink()
    page = Image.fromarray(make_scene(1)[0])
    save_image(data / "train/images/1.tif", page, save_all=True, append_images=[page])
    first, second = load_split(data).problems
    assert "transparency" in first and "stack of 2 pages" in second


def test_black_and_white_masks_with_three_classes_are_rejected(data):
    rewrite_masks(data, lambda m: 255 * m, lambda seed: make_scene(seed)[1] % 2)
    assert "exactly two classes" in load_split(data).problems[0]


def test_all_problems_are_found_at_once(data):
    images, masks = data / "train/images", data / "train/masks"
    save_image(masks / "0.png", make_scene(0)[1].astype(np.uint16) * 257)
    save_image(masks / "1.png", make_scene(1, (10, 20))[1])
    (images / "2.png").write_bytes((images / "2.png").read_bytes()[:500])
    (images / "3.png").unlink()
    save_image(images / "4.jpg", make_scene(4)[0])
    (masks / "5.png").unlink()
    save_image(masks / "5.jpg", make_scene(5)[1])
    text = "\n".join(load_split(data).problems)
    for expected in (
        "0.png has the label 257, 514",
        "1.png is 10x20",
        "2.png cannot be read",
        "3.png has no image",
        "4.jpg, ",
        "5.jpg cannot be read: JPEG",
    ):
        assert expected in text


def test_a_smoothed_color_mask_is_reported_with_its_color(data):
    (data / "classes.txt").write_text(COLORED_CLASSES)
    rewrite_masks(data, MASK_ENCODERS["color"], make_void_mask)
    smoothed = PALETTE[make_scene(1)[1]]
    smoothed[3, 3] = 69, 132, 79
    save_image(data / "train/masks/1.png", smoothed)
    (problem,) = load_split(data).problems
    assert "1.png has the color 69 132 79" in problem


def test_names_pair_across_case_and_unicode_variants(tmp_path):
    pairs = {
        "Stra\u00dfe v1.2.JPG": "Stra\u00dfe v1.2.PNG",
        "caf\u00e9.png": "cafe\u0301.png",
        "may/a.tif": "may/a.tif",
        "june/a.bmp": "june/a_mask.png",
        "IMG_1.webp": "img_1.png",
        "b.jpg": "b.jpg.png",
    }
    for seed, (image, mask) in enumerate(pairs.items()):
        save_image(tmp_path / "Images" / image, make_scene(seed)[0])
        save_image(tmp_path / "Masks" / mask, make_scene(seed)[1])
    for ignored_name in "Images/.DS_Store", "Images/._b.jpg", "Images/b.xmp", "Masks/Thumbs.db":
        (tmp_path / ignored_name).write_text("junk")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    dataset = load_split(tmp_path).dataset
    assert (dataset.problems, dataset.unlabeled) == ([], [])
    assert {e.image: e.mask for e in dataset.train} == {
        tmp_path / "Images" / image: tmp_path / "Masks" / mask for image, mask in pairs.items()
    }


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied_as_pillow_does(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / "a.png", make_scene(0)[0], exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_array_equal(read_image(path, Resolution(None))[0], expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("size", [None, (32, 48)])
def test_exif_rotation_is_applied(tmp_path, suffix, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / f"a.{suffix}", np.rot90(make_scene(0, (128, 192))[0]), exif=exif)
    pixels, original_size, _ = read_image(path, Resolution(size))
    assert original_size == images.read_image_size(path) == (128, 192)
    assert np.abs(pixels - np.float32(make_scene(0, size or original_size)[0])).mean() < 12


@pytest.mark.parametrize(
    "encoding",
    [
        lambda grey: grey.astype(np.uint16) * 257,
        lambda grey: np.float32(grey / 255),
        *(
            lambda grey, mode=mode: Image.fromarray(grey).convert(mode)
            for mode in ("L", "CMYK", "RGBA", "P")
        ),
    ],
)
def test_every_image_mode_decodes_to_the_same_rgb(tmp_path, encoding):
    grey = make_scene(0)[0][..., 1]
    pixels, _, _ = read_image(save_image(tmp_path / "a.tif", encoding(grey)), Resolution(None))
    np.testing.assert_array_equal(pixels, np.dstack([grey] * 3))


@given(st.tuples(st.integers(16, 6000), st.integers(16, 6000)))
def test_the_working_size_keeps_the_aspect_ratio(original_size):
    height, width = Resolution((256, 512)).compute_working_size(original_size)
    assert height <= 256 and width <= 512 and (height == 256 or width == 512)
    assert height == pytest.approx(
        width * original_size[0] / original_size[1], rel=0.05 + 0.5 / width, abs=1
    )


def test_unreadable_unlabeled_files_are_skipped_counted_and_named(data):
    (data / "unlabeled/11.png").write_bytes((data / "unlabeled/11.png").read_bytes()[:300])
    (data / "unlabeled/shot.cr3").write_bytes(b"raw")
    pool = load_unlabeled_pool(load_split(data))
    assert get_stems(pool.samples) == ["12", "13", "14", "15"]
    assert all(substring in pool.notes[0] for substring in ("Skipped 2", "11.png", "shot.cr3"))


def test_too_many_pixels_or_too_little_disk_is_rejected_before_decoding(data, monkeypatch):
    monkeypatch.setattr(images, "read_image", None)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="OMNI_TF_CACHE"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        load_split(data)
    save_image(data / "train/images/0.png", Image.new("1", (20_000, 13_000)))
    with pytest.raises(UserError, match=r"0\.png .* limit of 250,000,000 pixels"):
        load_split(data)


def test_files_are_decoded_once_per_version(tmp_path, monkeypatch):
    root = write_dataset(tmp_path, train=3, val=1)
    (root / "train/masks/0.png").unlink()
    mask = save_image(root / "train/masks/0.bmp", make_scene(0)[1])
    load_split(root)
    decoded = []
    monkeypatch.setattr(
        images, "read_image", lambda path, size: decoded.append(path.name) or read_image(path, size)
    )

    before = mask.stat()
    save_image(mask, make_scene(9)[1])  # the same size, and then the same mtime
    os.utime(mask, ns=(before.st_atime_ns, before.st_mtime_ns))
    save_image(root / "train/images/1.png", make_scene(8)[0])
    for subdirectory in "images", "masks":
        (root / "train" / subdirectory / "2.png").rename(root / "train" / subdirectory / "new.png")
    samples = load_split(root).labeled
    assert get_stems(samples) == ["0", "1", "new"]
    assert sorted(decoded) == ["1.png", "new.png"]
    np.testing.assert_array_equal(samples[0].labels(), make_scene(9)[1])
    np.testing.assert_array_equal(samples[1].read_pixels(), make_scene(8)[0])


@pytest.mark.parametrize(
    "text",
    [
        "bare ground\nGer\u00f6ll\n",
        "\ufeffbare ground \r\n\r\nGero\u0308ll\r\n\r\n",
        "# my classes\nbare ground 0 0 0\nGer\u00f6ll\t1\t2\t3",
        '"bare ground",0,0,0\nGer\u00f6ll;1;2;3;',
        "bare ground (0, 0, 0)\nGer\u00f6ll: [1, 2, 3]\nvoid 9 9 9",
        "name,r,g,b\nbare ground,0,0,0\nGer\u00f6ll,1,1,1",
        "name,id\nbare ground,0\nGer\u00f6ll = 1",
        "Classes:\nbare ground\nGer\u00f6ll\nvoid\nvoid",
        "0: bare ground\n1 Ger\u00f6ll",
    ],
)
def test_a_class_list_is_parsed_in_common_formats(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    classes = read_class_list(tmp_path / "classes.txt")
    assert classes.names == ["bare ground", "Ger\u00f6ll"]
    assert (classes.by_value[0], classes.by_value[1]) == (0, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "names 0"),
        (b"a, b, c", "one per line"),
        (b"a\nb\na", "line 3 .* repeats"),
        (b"my colors\na,0,0,0\nb,1,1,1", "heading"),
        (b"a 0 0 0\nb 0 0 300", "above 255"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        ("\n".join(f"c{n}" for n in range(300)).encode(), "2 to 255 classes"),
    ],
)
def test_an_invalid_class_list_is_rejected(tmp_path, content, message):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_class_list(tmp_path / "classes.txt")
