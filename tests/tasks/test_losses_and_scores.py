import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from omni_tf.datasets.samples import Prediction
from omni_tf.tasks.losses import TverskyLoss
from omni_tf.tasks.segmentation.scores import MaskScorer

loss_weights = st.floats(0.05, 1)


def make_example(seed):
    """Return labels, logits and probabilities. Class 3 is absent from the labels."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (2, 6, 5, 4)).astype("f")
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    return rng.choice([0, 1, 2, 255], (2, 6, 5)), logits, p


def compute_reference_loss(labels, p, alpha, beta, pooled, cross_entropy):
    p, labels = p[labels != 255].astype(float), labels[labels != 255]
    counts = {
        c: np.array(
            [p[labels == c, c].sum(), (1 - p[labels == c, c]).sum(), p[labels != c, c].sum()]
        )
        for c in range(p.shape[1])
    }
    groups = [sum(counts.values())] if pooled else [counts[c] for c in set(labels)]
    index = np.mean([tp / (tp + alpha * fn + beta * fp) for tp, fn, fp in groups])
    return 1 - index - cross_entropy * np.log(p[np.arange(len(p)), labels]).mean()


@given(st.integers(0, 1000), loss_weights, loss_weights, st.booleans(), st.sampled_from([0, 0.5]))
def test_loss_matches_the_definition(seed, alpha, beta, pooled, cross_entropy):
    labels, logits, p = make_example(seed)
    options = (alpha, beta, pooled, cross_entropy)
    expected = pytest.approx(compute_reference_loss(labels, p, *options), abs=1e-5)
    assert float(TverskyLoss(*options)(labels, p)) == expected
    assert float(TverskyLoss(*options, from_logits=True)(labels, logits)) == expected


@pytest.mark.parametrize("pooled", [True, False])
def test_swapping_alpha_and_beta_matters_only_per_class(pooled):
    labels, _, p = make_example(0)
    first, second = (float(TverskyLoss(a, 1 - a, pooled)(labels, p)) for a in (0.3, 0.7))
    assert (abs(first - second) < 1e-6) == pooled


@pytest.mark.parametrize("pooled", [True, False])
def test_an_all_void_batch_has_no_loss_and_no_gradient(pooled):
    logits = tf.Variable(make_example(0)[1])
    with tf.GradientTape() as tape:
        loss = TverskyLoss(0.3, 0.7, pooled, 1, from_logits=True)(np.full((2, 6, 5), 255), logits)
    assert float(loss) == 0
    assert not tape.gradient(loss, logits).numpy().any()


def test_sums_do_not_overflow_on_half_precision_input():
    p = tf.fill((1, 512, 512, 2), tf.constant(0.5, "float16"))
    assert float(TverskyLoss(1, 1)(np.zeros((1, 512, 512)), p)) == pytest.approx(0.5)


def test_the_loss_survives_serialization():
    labels, logits, _ = make_example(1)
    loss = TverskyLoss(0.2, 0.9, True, 0.5, from_logits=True)
    restored = keras.losses.deserialize(keras.losses.serialize(loss))
    assert float(restored(labels, logits)) == float(loss(labels, logits))


def test_scores_of_a_worked_example():
    """Void labels are ignored, a void prediction is an error, and an absent class has no IoU."""
    scores = MaskScorer(["road", "sidewalk", "car", "truck", "train"])
    ground_truth, labels = [0, 0, 0, 1, 255, 2, 2, 2], [0, 255, 1, 1, 0, 2, 2, 3]
    prediction = Prediction(None, np.uint8(labels), np.uint8(ground_truth), soft_intersection=3.5)
    scores.add_prediction(prediction)
    result = scores.compute_scores()
    assert result["miou"] == pytest.approx(0.375)
    assert list(result["iou"].values()) == [1 / 3, 1 / 2, 2 / 3, 0, None]
    assert result["pixel_accuracy"] == 4 / 7
    assert result["precision"] == pytest.approx((1 + 1 / 2 + 1 + 0) / 4)
    assert result["recall"] == pytest.approx((1 / 3 + 1 + 2 / 3) / 3)


@given(st.integers(0, 1000))
def test_scores_over_images_match_their_definitions(seed):
    labels, _, p = make_example(seed)
    scores = MaskScorer("abcd")
    for ground_truth, q in zip(np.uint8(labels), p, strict=True):
        intersection = q[ground_truth[..., None] == np.arange(4)].sum()
        scores.add_prediction(Prediction(None, np.uint8(q.argmax(-1)), ground_truth, intersection))
    result = scores.compute_scores()
    for key, weight in ("pooled_iou", 1), ("pooled_dice", 0.5):
        per_image = [
            1 - compute_reference_loss(*pair, weight, weight, True, 0)
            for pair in zip(labels, p, strict=True)
        ]
        assert result[key] == pytest.approx(np.mean(per_image), abs=1e-5)
        assert result[f"{key}_std"] == pytest.approx(np.std(per_image), abs=1e-5)
    keras_miou = keras.metrics.MeanIoU(4, ignore_class=255)(labels, p.argmax(-1))
    assert result["miou"] == pytest.approx(float(keras_miou), abs=1e-6)


def test_the_max_class_count_does_not_overflow():
    scores = MaskScorer([str(n) for n in range(255)])
    scores.add_prediction(Prediction(None, np.uint8([254, 255]), np.uint8([254, 254])))
    assert scores.compute_scores()["iou"]["254"] == 0.5
