"""Samples from arrays: held in memory, or stored as .npy files."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from omni_tf.config.settings import Levels
from omni_tf.datasets.classes import VOID, ClassTable, Label
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.array_files import ARRAYS_DIRECTORY
from omni_tf.datasets.decoding.bands import compute_levels
from omni_tf.datasets.decoding.images import Resolution, read_image, read_image_size, read_values
from omni_tf.datasets.loading import decode_examples
from omni_tf.datasets.samples import Sample

CLASSES = ClassTable([Label("background", 0), Label("leaf", 1)], "classes")
RESOLUTION = Resolution((16, 16))
IMAGE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
MASK = np.random.default_rng(0).choice([0, 1, VOID], (24, 40))


def save_array(directory, name, array):
    path = directory / ARRAYS_DIRECTORY / f"{name}.npy"
    path.parent.mkdir(exist_ok=True)
    np.save(path, array)
    return path


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0]], ids=["rgb", "grey"])
def test_in_memory_sample_equals_sample_from_files(tmp_path, monkeypatch, image):
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    sample = Sample.from_arrays("a", image, MASK, RESOLUTION)
    pixels, labels, full_size = sample.read_pixels(), sample.labels(), sample.render_preview()
    assert not list(tmp_path.iterdir())

    example = Example("a", tmp_path / "a.png", tmp_path / "mask.png")
    Image.fromarray(image).save(example.image)
    Image.fromarray(MASK.astype(np.uint8)).save(example.mask)
    expected = decode_examples([example], CLASSES, RESOLUTION).samples["a"]
    assert (sample.size, sample.working_size) == (expected.size, expected.working_size)
    np.testing.assert_array_equal(pixels, expected.read_pixels())
    np.testing.assert_array_equal(labels, expected.labels())
    np.testing.assert_array_equal(full_size, expected.render_preview())
    np.testing.assert_array_equal(sample.cache_entry.thumbnail, expected.cache_entry.thumbnail)
    np.testing.assert_array_equal(sample.ground_truth.read_full_size(), MASK)
    np.testing.assert_array_equal(
        sample.ground_truth.count_labels(), expected.ground_truth.count_labels()
    )


def test_in_memory_sample_copies_and_digests_its_arrays():
    image, mask = IMAGE.copy(), MASK.astype(np.uint8)
    sample = Sample.from_arrays("a", image, mask)
    image[:], mask[:] = 0, 0
    np.testing.assert_array_equal(sample.read_pixels(), IMAGE)
    np.testing.assert_array_equal(sample.labels(), MASK)
    same, edited = Sample.from_arrays("b", IMAGE, MASK), Sample.from_arrays("a", image, mask)
    assert sample.digest == same.digest != edited.digest
    assert sample.ground_truth.digests == same.ground_truth.digests != edited.ground_truth.digests
    assert Sample.from_arrays("a", IMAGE).labels is None


@pytest.mark.parametrize(
    ("image", "mask", "message"),
    [
        (IMAGE / 255, None, "must be uint8"),
        (IMAGE, MASK.T, "must have the shape"),
        (IMAGE, MASK / 2, "must hold integers"),
        (IMAGE, MASK - 1, "from -1 to 254"),
    ],
)
def test_in_memory_sample_rejects_invalid_arrays(image, mask, message):
    with pytest.raises(ValueError, match=message):
        Sample.from_arrays("a", image, mask)


@pytest.mark.parametrize(
    ("values", "bands"),
    [
        (IMAGE, ()),
        (IMAGE, (3, 1)),
        (IMAGE[..., 0], ()),
        (IMAGE[..., 0] > 99, ()),
        (IMAGE[..., 0] * np.uint16(13), ()),
        (IMAGE / np.float32(255), ()),
        (np.dstack([IMAGE, IMAGE]).astype(np.int16) - 50, (6, 2, 1)),
    ],
)
def test_npy_image_decodes_like_tiff(tmp_path, values, bands):
    paths = save_array(tmp_path, "a", values), tmp_path / "a.tif"
    photometric = "rgb" if values.shape[2:] == (3,) else "minisblack"
    layout = {"planarconfig": "contig"} if values.ndim == 3 else {}
    tifffile.imwrite(paths[1], values, photometric=photometric, **layout)
    stored = [read_values(path, bool(bands)) for path in paths]
    levels = [Levels() if item is None else compute_levels(iter([item]), bands) for item in stored]
    assert levels[0] == levels[1]
    assert read_image_size(paths[0]) == (24, 40)
    actual, expected = (read_image(path, Resolution((16, 16), levels=levels[0])) for path in paths)
    np.testing.assert_array_equal(actual.pixels, expected.pixels)


def test_npy_masks_are_never_reinterpreted(tmp_path):
    image = save_array(tmp_path, "image", IMAGE)

    def decode(mask):
        example = Example("a", image, save_array(tmp_path, f"mask{mask.max()}", mask))
        return decode_examples([example], CLASSES, Resolution(None))

    np.testing.assert_array_equal(decode(MASK).samples["a"].labels(), MASK)
    assert "the label 2" in decode(1 + (MASK == 1)).problems[0]
    assert "void" in decode(VOID * (MASK == 1)).problems[0]


def test_npy_files_of_the_user_and_pickles_are_not_decoded(tmp_path):
    np.save(tmp_path / "a.npy", IMAGE)
    pickled = save_array(tmp_path, "b", np.array([[{}]]))
    examples = [Example("a", tmp_path / "a.npy"), Example("b", pickled)]
    assert len(decode_examples(examples, CLASSES, RESOLUTION).skipped) == 2
