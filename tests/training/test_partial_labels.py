"""The loss on sets of allowed classes, and pseudo-labels within those sets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.label_sets import LabelSets
from omni_tf.tasks.losses import TverskyLoss, compute_partial_label_loss, compute_pseudo_label_loss
from omni_tf.tasks.segmentation.codec import compute_pseudo_targets


def make_pixels(seed, count=40, class_count=4):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (count, class_count)).astype(np.float32)
    return logits, rng.random((count, class_count)) < 0.4


@given(st.integers(0, 1000))
def test_the_loss_of_one_allowed_class_is_cross_entropy(seed):
    logits, _ = make_pixels(seed)
    labels = np.arange(len(logits)) % 4
    loss = compute_partial_label_loss(logits, np.eye(4, dtype=bool)[labels])
    np.testing.assert_allclose(loss, -log_softmax(logits, 1)[range(40), labels], atol=1e-5)


@given(st.integers(0, 1000))
def test_the_loss_matches_a_loop_over_the_pixels(seed):
    logits, allowed = make_pixels(seed)
    true_positives, false_negatives, false_positives = np.zeros((3, 4))
    losses = []
    for p, row in zip(softmax(logits.astype(float), 1), allowed, strict=True):
        if row.any():
            losses.append(-np.log(p[row].sum()))
            false_positives += p * ~row
            true_positives += p * row * (row.sum() == 1)
            false_negatives += (1 - p) * row * (row.sum() == 1)
    errors = 0.3 * false_negatives + 0.7 * false_positives
    indices = (true_positives / (true_positives + errors))[true_positives > 0]
    targets = allowed.astype(np.float32)
    loss = TverskyLoss(0.3, 0.7, cross_entropy=0.5, from_logits=True)
    actual = loss.compute_from_targets(targets, logits, has_label_sets=True)
    assert float(actual) == pytest.approx(1 - indices.mean() + 0.5 * np.mean(losses), rel=1e-4)
    ones = np.ones((40, 1), np.float32)
    actual = compute_pseudo_label_loss(logits, targets, ones, ones, False, has_label_sets=True)
    assert float(actual) == pytest.approx(np.sum(losses) / 40, rel=1e-4)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("online", [[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 1, 0]]),
        ("stored", [[0, 0, 1], [1, 1, 0], [1, 0, 0], [1, 1, 0]]),
    ],
)
def test_pseudo_labels_stay_within_the_set(mode, expected):
    """The teacher prefers class 2 on a void pixel, on two sets without it, and on a click."""
    sets = LabelSets(3)
    codes = [255, sets.encode_set(0b011), 0, sets.encode_set(0b011)]
    channels = np.int32([[[(0, code, 2) for code in codes]]])
    logits = np.float32([[[(0, 5, 9), (0, 5, 9), (0, 5, 9), (5, 5, 9)]]])
    student = StudentSettings(pseudo_labels=mode, threshold=0.7)
    online_logits = logits if student.is_online else None
    targets, _ = compute_pseudo_targets(
        channels, 3, student, online_logits, None, sets.build_table()[None]
    )
    assert np.asarray(targets.values * targets.weights)[0, 0].tolist() == expected
