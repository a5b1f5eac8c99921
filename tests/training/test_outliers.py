"""The student of a frozen encoder skips the unlabeled images that resemble no labeled image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import make_class_table, make_settings
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.samples import Sample
from omni_tf.models.feature_extraction import InMemoryFeatures
from omni_tf.tasks.segmentation.store import MaskStore
from omni_tf.training.input_pipeline import TrainingData, build_training_batches
from omni_tf.training.outliers import compute_similarities, find_outliers

STUDENT = StudentSettings(pseudo_labels="online", unlabeled_share=0.5)
OUTLIER_COLOR = (0, 0, 250)


@given(st.integers(0, 1000))
def test_similarities_match_scipy_on_the_last_quarter_of_the_channels(seed):
    grids = np.random.default_rng(seed).normal(size=(5, 3, 4, 16))
    tokens = grids[..., 12:].reshape(5, 12, 4)
    distances = [cdist(query, tokens[:2].reshape(-1, 4), "cosine") for query in tokens[2:]]
    expected = [1 - matrix.min(1).mean() for matrix in distances]
    np.testing.assert_allclose(compute_similarities(grids[:2], grids[2:]), expected, atol=1e-5)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=60))
def test_outliers_are_the_lowest_quarter_at_most(values):
    similarities = np.array(values)
    is_outlier = find_outliers(similarities)
    assert is_outlier.sum() <= (len(values) + 2) / 4
    assert (similarities[is_outlier] < similarities[~is_outlier].min()).all()


def encode_colors(image):
    return np.tile(image[::16, ::16], 4).astype(np.float16)


def make_color_sample(name, color, has_mask=False):
    mask = np.zeros((32, 32), np.uint8) if has_mask else None
    return Sample.from_arrays(name, np.full((32, 32, 3), color, np.uint8), mask)


@pytest.mark.parametrize(
    ("plan", "has_partial_mask", "is_skipped"),
    [("light", False, True), ("light", True, False), ("basic", False, False)],
)
def test_an_outlier_is_in_no_batch(plan, has_partial_mask, is_skipped, capsys):
    classes, labeled = make_class_table(2), make_color_sample("labeled", (200, 50, 0), True)
    store = MaskStore(Path(), classes, STUDENT)
    pool = [store.attach_labels(make_color_sample(f"{n}", (200, n, 0)), None) for n in range(24)]
    partial_mask = labeled.ground_truth if has_partial_mask else None
    pool.append(store.attach_labels(make_color_sample("blue", OUTLIER_COLOR), None, partial_mask))
    settings = replace(make_settings(frozen=True, plan=plan, size=(32, 32)), steps=1, batch_size=8)
    get_batch = build_training_batches(
        TrainingData(classes, [labeled], pool),
        settings,
        STUDENT,
        seed=0,
        features=InMemoryFeatures(encode_colors, 12, 16),
    )
    images = np.concatenate([get_batch(step)["unlabeled"]["images"] for step in range(50)])
    colors = set(map(tuple, images[:, 0, 0].tolist()))
    assert len(colors) == 25 - is_skipped and (OUTLIER_COLOR in colors) != is_skipped
    assert ("skips them: blue" in capsys.readouterr().out) == is_skipped
