"""Arrays are stored as .npy files, and their masks are read as class indices."""

import numpy as np
import pytest
from helpers import load_split, make_scene, save_image

from omni_tf.datasets.readers.arrays import replace_arrays_with_directories
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.runtime.messages import UserError

IMAGES, MASKS = map(np.stack, zip(*map(make_scene, range(6)), strict=True))


def store_arrays(run_directory, **options):
    (directory,) = replace_arrays_with_directories(options, run_directory)["data"]
    return directory


def test_arrays_keep_their_splits_pixels_and_class_indices(tmp_path):
    # In mask files, the absence of 0 would suggest that the classes count from 1.
    masks, names = MASKS.astype(int) + 1, ["unlabeled", "a, b", "#c", "4 wheels"]
    masks[:, 0] = -1
    options = {"classes": names}
    for prefix, subset in ("", slice(3)), ("val_", slice(3, 5)), ("test_", slice(5, 6)):
        options |= {f"{prefix}images": IMAGES[subset], f"{prefix}masks": masks[subset]}
    directory = store_arrays(tmp_path, **options)
    assert {path.suffix for path in directory.rglob("*.*")} == {".npy", ".json"}
    split = load_split(directory)
    assert (split.problems, split.dataset.classes.names) == ([], names)
    assert (len(split.labeled), len(split.val), len(split.test)) == (3, 2, 1)
    samples = split.labeled + split.val + split.test
    np.testing.assert_array_equal([sample.read_pixels() for sample in samples], IMAGES)
    np.testing.assert_array_equal([sample.labels() for sample in samples], masks.astype(np.uint8))


def test_255_marks_the_objects_of_black_and_white_masks(tmp_path):
    split = load_split(store_arrays(tmp_path, images=IMAGES, masks=255 * (MASKS == 1)))
    samples = split.decoded.get_samples(split.dataset.examples)
    np.testing.assert_array_equal([sample.labels() for sample in samples], MASKS == 1)


def test_255_is_void_with_two_classes(tmp_path):
    masks = np.uint8([0, 1, 255])[MASKS]
    split = load_split(store_arrays(tmp_path, images=IMAGES, masks=masks))
    samples = split.decoded.get_samples(split.dataset.examples)
    np.testing.assert_array_equal([sample.labels() for sample in samples], masks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": MASKS, "classes": ["a", "b"]}, r"masks\[0\] has the class index 2"),
        ({"masks": 255 * (MASKS == 1), "classes": ["a", "b", "c"]}, "only 0 and 255"),
        ({"masks": MASKS, "classes": ["a"]}, "`classes` must"),
    ],
)
def test_invalid_class_indices_are_rejected_before_storing(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        store_arrays(tmp_path, images=IMAGES, **options)
    assert not any(tmp_path.iterdir())


def test_image_files_that_an_older_version_stored_are_reused(tmp_path):
    image = np.arange(48, dtype=np.uint8).reshape(6, 8)
    directory = tmp_path / ".arrays/a37bb5eb589c534e"
    image_path = save_image(directory / "train/images/00000.png", image)
    save_image(directory / "train/masks/00000.png", image % 2)
    (directory / "classes.txt").write_text("0 background\n1 object\n")
    assert store_arrays(tmp_path, images=[image], masks=[image % 2]) == directory
    assert [example.image for example in open_dataset(directory).train] == [image_path]
