from collections import Counter

import numpy as np
import pytest
from helpers import COLORS, load_split, make_scene, make_settings, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import warp_batch

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.augmentation import Window
from omni_tf.training.batches import TrainingBatches, ValidationBatches
from omni_tf.training.input_pipeline import build_input_pipeline


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 99))
def test_a_student_batch_has_10_labeled_samples_and_covers_all_evenly(labeled, pseudo, seed):
    labeled_ids, pseudo_ids = list(range(labeled)), list(range(100, 100 + pseudo))
    settings = make_settings(batch_size=16)
    batches = TrainingBatches(labeled_ids, pseudo_ids, settings, seed, StudentSettings())
    drawn = np.array(
        [batches.select_samples(n, 0) + batches.select_samples(n, 1) for n in range(9)]
    )
    for sub_batch, samples in (drawn[:, :10], labeled_ids), (drawn[:, 10:], pseudo_ids):
        counts = Counter(sub_batch.ravel().tolist())
        assert set(counts) <= set(samples)
        assert np.ptp([counts[sample] for sample in samples]) <= 1


def test_a_batch_depends_only_on_seed_and_step(data):
    def get_batch(seed, step):
        return TrainingBatches(load_split(data).labeled, [], make_settings(), seed)(step)["labeled"]

    np.testing.assert_equal(get_batch(1, 7), get_batch(1, 7))
    for other in get_batch(2, 7), get_batch(1, 8):
        assert all((other[key] != get_batch(1, 7)[key]).any() for key in other)
    assert len(np.unique(get_batch(1, 7)["jitter"])) == 16


def test_the_input_pipeline_delivers_the_steps_in_order(data):
    batches = TrainingBatches(load_split(data).labeled, [], make_settings(), 0)
    pipeline = build_input_pipeline(batches, range(3, 9))
    delivered = [batch for (batch,) in pipeline.as_numpy_iterator()]
    np.testing.assert_equal(delivered, [batches(step) for step in range(3, 9)])


def draw_augmented_batch(samples, **overrides):
    sub_batch = TrainingBatches(samples, [], make_settings(**overrides), 0)(0)["labeled"]
    window = Window(sub_batch["rows"], sub_batch["columns"], sub_batch.get("angles"))
    return sub_batch, *warp_batch(sub_batch["images"], sub_batch["labels"], window)


def test_without_zoom_an_image_is_unchanged_or_flipped(data):
    samples = load_split(data).labeled
    batch, images, _ = draw_augmented_batch(samples, recipe="thesis", batch_size=400)
    unflipped = (images == batch["images"]).all((1, 2, 3))
    mirrored = (images == batch["images"][:, :, ::-1]).all((1, 2, 3))
    assert (unflipped ^ mirrored).all()
    assert 0.4 < mirrored.mean() < 0.6


@pytest.mark.parametrize("rotation", [0, 40])
@pytest.mark.parametrize("size", [(32, 48), (60, 30)])
def test_masks_stay_aligned_with_their_images_after_zoom(tmp_path, size, rotation):
    samples = load_split(write_dataset(tmp_path, size, train=4, val=1)).labeled
    _, images, masks = draw_augmented_batch(samples, batch_size=32, rotation=rotation)
    nearest = np.linalg.norm(images[..., None, :] - COLORS, axis=-1).argmin(-1)
    assert (nearest == masks)[masks != 255].mean() > 0.93
    assert (masks != 255).any((1, 2)).all()


def test_validation_covers_each_pixel_once_and_pads_with_void(tmp_path):
    samples = load_split(write_dataset(tmp_path, (20, 30), val=5, train=1), size=(20, 30)).val
    batches = ValidationBatches(samples, make_settings(size=(20, 30)))
    masks = np.concatenate([batches(step)["validation"]["labels"] for step in range(len(batches))])
    assert masks.shape == (8, 32, 32)
    expected = [make_scene(seed, (20, 30))[1] for seed in range(5)]
    np.testing.assert_array_equal(masks[:5, :20, :30], expected)
    assert (masks != 255).sum() == 5 * 20 * 30


def test_crops_have_random_positions_and_aligned_masks(tmp_path):
    samples = load_split(write_dataset(tmp_path, (64, 96), train=1, val=1), size=None).labeled
    settings = make_settings(size=None, crop=(16, 16), batch_size=32)
    batch = TrainingBatches(samples, [], settings, 0)(0)["labeled"]
    nearest = np.linalg.norm(batch["images"][..., None, :] - COLORS, axis=-1).argmin(-1)
    np.testing.assert_array_equal(nearest, batch["labels"])
    assert len(np.unique(batch["images"], axis=0)) > 28
