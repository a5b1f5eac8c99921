"""The stored mosaics of a frozen encoder's labeled images, and the batches that they feed."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import make_class_table, make_settings
from hypothesis import given
from hypothesis import strategies as st

from omni_tf.datasets.samples import Sample
from omni_tf.tasks.catalog import build_codec
from omni_tf.training.augmented_copies import iter_augmented_samples, sample_anchors

SETTINGS = make_settings(
    frozen=True, plan="full", steps=40, size=(64, 96), zoom=(0.5, 3.5), jitter=(1, 1)
)


def make_spot_sample(size=(64, 96)):
    """Return a sample whose gray level encodes its class, with one small object of class 2."""
    mask = np.zeros(size, np.uint8)
    mask[size[0] // 4 :], mask[-14:-6, -20:-12] = 1, 2
    return Sample.from_arrays("spot", 50 + 100 * mask, mask)


def get_copies(sample, **changes):
    codec = build_codec(make_class_table(3), replace(SETTINGS, **changes))
    return [(copy.read_pixels(), copy.labels()) for copy in iter_augmented_samples([sample], codec)]


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        ((64, 96), {}),
        ((40, 70), {"size": (48, 80), "rotation": 20}),  # padded, with an odd number of patches
        ((400, 600), {"size": None, "crop": (64, 96)}),
    ],
)
def test_mosaics_keep_pixels_and_labels_aligned_and_show_the_rare_class(size, changes):
    copies = get_copies(make_spot_sample(size), **changes)
    input_size = replace(SETTINGS, **changes).input_size
    assert len(copies) == 8
    for image, labels in copies:
        assert image.shape[:2] == labels.shape == input_size
        is_labeled = labels != 255
        errors = np.abs(image[..., 0] - (50 + 100.0 * labels))[is_labeled]
        assert (errors <= 50).mean() > 0.95 and (labels == 2).any()


@pytest.mark.parametrize(
    "changes", [{"zoom": (1, 1)}, {"flip": False}, {"rotation": 20}, {"jitter": (0.5, 1.5)}]
)
def test_each_augmentation_option_changes_the_mosaics(changes):
    sample = make_spot_sample()
    images, changed_images = (
        np.stack([image for image, _ in get_copies(sample, steps=10, **options)])
        for options in ({}, changes)
    )
    assert (images != changed_images).any()


@given(st.integers(0, 1000))
def test_anchors_lie_on_labels_and_favor_small_classes(seed):
    rng = np.random.default_rng(seed)
    mask = rng.choice([0, 2, 255], (80, 100), p=[0.45, 0.05, 0.5]).astype(np.uint8)
    labels = mask[*sample_anchors(Sample.from_arrays("image", mask, mask)).T]
    expected = 1 / (1 + np.sqrt((mask == 2).sum() / (mask == 0).sum()))
    assert 255 not in labels and (labels == 2).mean() == pytest.approx(expected, abs=0.07)


def test_stray_pixels_do_not_take_all_anchors():
    mask = np.zeros((64, 64), np.uint8)
    mask[0, 0] = 1
    labels = mask[*sample_anchors(Sample.from_arrays("image", mask, mask)).T]
    assert labels.mean() == pytest.approx(0.8, abs=0.05)


def test_a_void_mask_gives_void_copies():
    void = np.full((64, 96), 255, np.uint8)
    copies = get_copies(Sample.from_arrays("void", void, void), steps=5)
    assert [np.unique(labels).tolist() for _, labels in copies] == [[255]]
