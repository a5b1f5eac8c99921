import numpy as np
import pytest
from helpers import make_scene
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import apply_pillow_jitter, warp_batch
from PIL import Image
from scipy import ndimage

from omni_tf.datasets.augmentation import Window, apply_color_jitter, sample_bilinear


def compute_jitter_error(seed, factors):
    images = np.random.default_rng(seed).integers(256, size=(len(factors), 20, 30, 3), dtype="u1")
    expected = [apply_pillow_jitter(*pair) for pair in zip(images, factors, strict=True)]
    return np.abs(np.asarray(apply_color_jitter(images, np.float32(factors))) - expected)


@given(st.integers(0, 1000), st.floats(0, 2))
def test_each_adjustment_is_within_one_level_of_pillow(seed, factor):
    assert compute_jitter_error(seed, np.where(np.eye(4), factor, 1)).max() <= 1


@given(st.integers(0, 1000))
def test_the_combined_adjustments_match_pillow_for_each_image(seed):
    error = compute_jitter_error(seed, np.random.default_rng(seed).uniform(0.7, 1.3, (3, 4)))
    assert error.max() <= 3
    assert (error == 0).mean() > 0.99


def test_factors_of_one_change_nothing():
    images = make_scene(0)[0][None]
    np.testing.assert_array_equal(apply_color_jitter(images, np.ones((1, 4), "f")), images)


@given(st.integers(5, 40), st.integers(7, 40))
def test_bilinear_upsampling_matches_pillow(height, width):
    source = np.random.default_rng(height).random((5, 7), "f")
    rows = (np.arange(height, dtype="f") + 0.5) * 5 / height - 0.5
    columns = (np.arange(width, dtype="f") + 0.5) * 7 / width - 0.5
    result = sample_bilinear(source[None, :, :, None], Window(rows[None], columns[None]))
    expected = Image.fromarray(source).resize((width, height), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(np.asarray(result)[0, :, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize("shift", [0, 5])
def test_images_and_masks_are_warped_together_and_padded_with_void(shift):
    images, masks = (np.stack(arrays) for arrays in zip(make_scene(0), make_scene(1), strict=True))
    rows = np.float32([np.arange(32) - shift, np.arange(32)])
    columns = np.float32([np.arange(48), np.arange(48)[::-1]])
    warped_images, labels = warp_batch(images, masks, Window(rows, columns))
    np.testing.assert_array_equal(warped_images[0, shift:], images[0, : 32 - shift])
    np.testing.assert_array_equal(labels[0, shift:], masks[0, : 32 - shift])
    assert (labels[0, :shift] == 255).all() and not warped_images[0, :shift].any()
    np.testing.assert_array_equal(warped_images[1], images[1, :, ::-1])
    np.testing.assert_array_equal(labels[1], masks[1, :, ::-1])


@given(st.floats(-180, 180))
def test_rotation_matches_scipy(degrees):
    image, mask = make_scene(0)
    coordinates = (np.arange(side, dtype="f")[None] for side in mask.shape)
    window = Window(*coordinates, np.float32([np.radians(degrees)]))
    (rotated,), (labels,) = warp_batch(image[None], mask[None], window)
    expected = ndimage.rotate(np.float32(image), -degrees, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(rotated[labels != 255], expected[labels != 255], atol=0.01)
    expected = ndimage.rotate(
        mask, -degrees, reshape=False, order=0, mode="grid-constant", cval=255
    )
    assert (labels == expected).mean() > 0.97
