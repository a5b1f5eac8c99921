"""Generated images, masks and data sets that several test modules share."""

import numpy as np
from helpers import CLASSES, make_scene, save_image
from PIL import Image
from scipy import ndimage

import omni_tf
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.images import Resolution, read_image, read_image_size
from omni_tf.datasets.split import measure_levels

PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[[1, 2, 255]] = (10, 200, 30), (128, 64, 128), (255, 255, 255)
RGB = np.uint8(np.random.default_rng(0).integers(0, 256, (32, 48, 3)))
RGB[0], RGB[1] = 0, 255  # so that the measured range is the full range


def make_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(palette).tobytes())
    return image


def make_object_mask(seed):
    """Return a mask of two boxes, 1 and 2, on a background of 0."""
    mask = np.zeros((32, 48), np.uint8)
    mask[4 + seed : 20, 4:18], mask[8:26, 26 : 40 + seed] = 1, 2
    return mask


def write_object_dataset(root, classes, transform=lambda mask: mask, suffix="png", **options):
    for seed in range(4):
        save_image(root / f"images/{seed}.png", make_scene(seed)[0])
        save_image(root / f"masks/{seed}.{suffix}", transform(make_object_mask(seed)), **options)
    (root / "classes.txt").write_text(classes)
    return root


def count_class_pixels(root):
    return list(omni_tf.check(data=root, run=root / ".run")["pixels"].values())


EXPECTED_COUNTS = np.bincount(np.ravel([make_object_mask(seed) for seed in range(4)])).tolist()


def make_photo(seed, size=(96, 144)):
    """Return an image with detail at several scales, as photos have."""
    rng = np.random.default_rng(seed)
    layers = (
        Image.fromarray(rng.integers(256, size=(n, n, 3), dtype="u1")).resize(size[::-1], 3)
        for n in (4, 9, 20)
    )
    return Image.fromarray(np.average(list(map(np.asarray, layers)), 0, [3, 2, 1]).astype("u1"))


def add_example(root, name, image, mask=None):
    """Save `image` as DIRECTORY/images/FILE for the `name` DIRECTORY:FILE, with its mask."""
    directory, _, file = name.partition(":") if ":" in name else (".", "", name)
    save_image(root / directory / "images" / file, image)
    mask = make_scene(0, image.size[::-1])[1] if mask is None else mask
    save_image((root / directory / "masks" / file).with_suffix(".png"), mask)
    (root / "classes.txt").write_text("\n".join(CLASSES))


def redraw_as_polygons(labels):
    """Redraw each region as the polygon through its outermost pixels' centers, as CVAT does."""
    drawn = np.zeros_like(labels)
    for index in np.setdiff1d(labels, 0):
        region = ndimage.binary_fill_holes(labels == index)
        is_inside = region[:-1, :-1] & region[1:, :-1] & region[:-1, 1:] & region[1:, 1:]
        drawn[:-1, :-1][is_inside] = index
    return drawn


def read_with_measured_levels(path, bands=()):
    levels = measure_levels([Example("", path)], bands)
    decoded = read_image(path, Resolution(None, levels=levels))
    assert read_image_size(path) == decoded.size
    return decoded.pixels
