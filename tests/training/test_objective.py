"""The mixing masks, targets and losses of a student, against NumPy references."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    build_tiny_network,
    load_split,
    make_class_table,
    make_scene,
    make_settings,
    write_dataset,
)
from hypothesis import given
from hypothesis import strategies as st

from omni_tf.config.settings import StudentSettings
from omni_tf.datasets.augmentation import (
    apply_gaussian_blur,
    build_box_mask,
    build_cow_mask,
    mix_images,
)
from omni_tf.datasets.samples import Prediction, PseudoLabel
from omni_tf.evaluation.verdict import compare_counts
from omni_tf.models.optimized.cpu_layers import TRAINING_LAYERS
from omni_tf.models.optimized.rewrites import optimize_for_training
from omni_tf.pipeline.pseudo_labels import compute_kept_levels
from omni_tf.tasks.codec import Targets
from omni_tf.tasks.losses import TverskyLoss, compute_pseudo_label_loss
from omni_tf.tasks.segmentation.codec import MaskCodec, compute_pseudo_targets
from omni_tf.tasks.segmentation.scores import MaskScorer
from omni_tf.tasks.segmentation.store import MaskStore
from omni_tf.training.batches import NO_BLUR, TrainingBatches, sample_mixing
from omni_tf.training.objective import Objective
from omni_tf.training.optimizers import MovingAverage, build_optimizer

seeds = st.integers(0, 1000)


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def blur_reference(channel, sigma):
    """Return a separable Gaussian blur, normalized by the kernel mass inside the image."""
    kernel = np.exp(-0.5 * (np.arange(-60, 61) / sigma) ** 2)

    def blur_1d(values):
        return (np.convolve(values, kernel) / np.convolve(np.ones(len(values)), kernel))[60:-60]

    with np.errstate(invalid="ignore"):
        return np.apply_along_axis(blur_1d, 1, np.apply_along_axis(blur_1d, 0, channel))


@given(seeds)
def test_cow_masks_are_blurred_noise_thresholded_at_its_mean(seed):
    drawn = sample_mixing("cow", 3, (48, 64), np.random.default_rng(seed))
    masks = np.asarray(build_cow_mask(**drawn))
    for mask, noise, sigma in zip(masks, *drawn.values(), strict=True):
        smooth = blur_reference(np.float64(noise), sigma)
        assert (mask == (smooth > smooth.mean())).mean() > 0.999
        assert 0.4 < mask.mean() < 0.6


def test_cow_sigmas_match_the_poster_at_its_crop_size():
    sigmas = sample_mixing("cow", 40, (513, 513), np.random.default_rng(0))["sigmas"]
    assert 13 <= sigmas.min() < 15 < 23 < sigmas.max() <= 25


def test_blur_is_gaussian_and_can_be_disabled():
    images = np.float32([make_scene(0)[0], make_scene(1)[0]])
    blurred = np.asarray(apply_gaussian_blur(images, np.float32([1.5, NO_BLUR])))
    expected = blur_reference(images[0, ..., 1], 1.5)
    np.testing.assert_allclose(blurred[0, ..., 1], expected, atol=1e-3)
    np.testing.assert_allclose(blurred[1], images[1], atol=1e-3)


@given(seeds)
def test_cutmix_pastes_a_box_from_the_preceding_image(seed):
    rng = np.random.default_rng(seed)
    boxes, values = sample_mixing("cut", 4, (20, 30), rng)["boxes"], rng.random((4, 20, 30, 2), "f")
    expected = values.copy()
    for n, (top, left, bottom, right) in enumerate(boxes):
        assert 0 <= top <= bottom <= 20 and 0 <= left <= right <= 30
        expected[n, top:bottom, left:right] = values[n - 1, top:bottom, left:right]
    np.testing.assert_array_equal(mix_images(build_box_mask(boxes, 20, 30), values), expected)


@given(seeds)
def test_the_symmetric_loss_matches_the_poster(seed):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(0, 2, (2, 5, 6, 4)).astype("f"), rng.integers(4, size=(2, 5, 6))
    weight = rng.random((2, 5, 6, 1), "f")
    p = np.take_along_axis(compute_softmax(logits), labels[..., None], -1)
    arguments = logits, np.eye(4, dtype="f")[labels], weight, np.ones_like(weight)
    symmetric = (weight * (2 * -np.log(p) + 9.21034 * (1 - p))).mean()
    assert float(compute_pseudo_label_loss(*arguments, True)) == pytest.approx(symmetric, 1e-5)
    forward = -(weight * np.log(p)).mean()
    assert float(compute_pseudo_label_loss(*arguments, False)) == pytest.approx(forward, 1e-5)


def test_a_weight_of_two_counts_a_pixel_twice():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(1, 1, 8, 3)).astype("f"), rng.integers(3, size=(1, 1, 8))
    weights = rng.integers(3, size=8)
    loss = TverskyLoss(0.3, 0.7, cross_entropy=1, from_logits=True)
    weighted = loss.compute_from_targets(np.float32(np.eye(3)[labels] * weights[:, None]), logits)
    repeated = loss(labels.repeat(weights, 2), logits.repeat(weights, 2))
    assert float(weighted) == pytest.approx(float(repeated), 1e-5)


@given(seeds, st.sampled_from(["stored", "online", "both"]))
def test_targets_match_a_pixel_by_pixel_reference(seed, source):
    rng = np.random.default_rng(seed)
    status, label = rng.choice([0, 0, 1, 255], 40), rng.integers(3, size=40)
    annotated = np.where(status == 255, 255, rng.choice([0, 2, 255, 255, 255], 40))
    online, student_logits = rng.normal(0, 3, (2, 40, 3)).astype("f")
    channels = np.int32(np.stack([status, annotated, np.where(status == 255, 255, label)], -1))
    student = StudentSettings(pseudo_labels=source, threshold=0.8)
    logits = online[None, None] if student.is_online else None
    targets, counts = compute_pseudo_targets(
        channels[None, None], 3, student, logits, student_logits[None, None]
    )

    expected_counts = np.zeros((2, 3))
    pixels = zip(*(np.asarray(values)[0, 0] for values in targets), strict=True)
    for n, (target, weight, is_valid) in enumerate(pixels):
        if status[n] == 255:
            assert not (target.any() or weight or is_valid)
            continue
        confident = source != "stored" and compute_softmax(online[n]).max() >= 0.8
        chosen = online[n].argmax() if confident or source == "online" else label[n]
        kept = confident or (source != "online" and status[n] == 0)
        expected_counts[:, chosen] += 1, kept
        expected = chosen, kept * compute_softmax(student_logits[n])[chosen]
        if annotated[n] != 255:
            expected = annotated[n], 1
        assert target.tolist() == np.eye(3)[expected[0]].tolist()
        assert weight[0] == pytest.approx(expected[1], abs=1e-6)
    np.testing.assert_array_equal(counts, expected_counts)


@pytest.mark.parametrize(("classes", "temperature"), [(2, 0.5), (3, 1), (20, 0.5), (20, 2)])
def test_soft_labels_round_trip_through_the_store_in_under_1_mb(tmp_path, classes, temperature):
    split = load_split(write_dataset(tmp_path, (256, 512), train=1, val=1), size=None)
    rng = np.random.default_rng(0)
    # Noise is the worst case for compression.
    p = compute_softmax(rng.normal(0, 1, (1, 256, 512, classes))).astype("f")
    student = StudentSettings(temperature=temperature)
    split.dataset.classes.get_palette = lambda: [(n, n, n) for n in range(256)]
    store, sample = MaskStore(tmp_path / "store", split.dataset.classes, student), split.labeled[0]
    channels = MaskCodec(split.dataset.classes, make_settings()).decode_labels(p, None, soft=True)
    store.write_label(PseudoLabel(sample, np.asarray(channels)[0], 0, 0, 0))
    assert sum(path.stat().st_size for path in store.directory.rglob("*.png")) < 1e6

    channels = store.attach_labels(sample, np.ones((256, 256), bool)).labels(np.s_[:20, :20])
    targets, _ = compute_pseudo_targets(np.int32(channels[None]), classes, student)
    p = p[:, :20, :20]
    tail = p.argsort(-1).argsort(-1) < classes - 3
    p = np.where(tail, (p * tail).sum(-1, keepdims=True) / max(classes - 3, 1), p)
    np.testing.assert_allclose(targets.values, compute_softmax(np.log(p) / temperature), atol=0.025)


@given(seeds, st.floats(0.05, 0.9))
def test_filtering_drops_the_least_confident_of_each_class(seed, drop):
    rng = np.random.default_rng(seed)
    levels = [rng.integers(200, 256, 5000), rng.integers(60, 130, 300)]  # a common and a rare class
    histogram = np.array([np.bincount(class_levels, minlength=256) for class_levels in levels])
    kept = compute_kept_levels(histogram, StudentSettings(drop=drop))
    for class_levels, is_kept in zip(levels, kept, strict=True):
        np.testing.assert_array_equal(
            is_kept[class_levels],
            class_levels >= np.sort(class_levels)[int(drop * len(class_levels))],
        )
    band = compute_kept_levels(histogram, StudentSettings(band=(0.4, 0.8)))
    assert np.flatnonzero(band[0]).tolist() == list(range(102, 205))


FULL_STUDENT = StudentSettings(
    unlabeled_share=0.5, pseudo_labels="both", threshold=0.5, mix="cow", strong=True, weighting=True
)


def make_student_step(tmp_path, student, **overrides):
    """Return an objective and a batch of portrait images, two thirds of which is padding."""
    split = load_split(write_dataset(tmp_path, (64, 32), train=4, val=1))
    store = MaskStore(tmp_path / "store", split.dataset.classes, student)
    for sample in split.labeled:
        store.write_label(PseudoLabel(sample, np.dstack([sample.labels()] * 2), 0, 0, 0))
    pseudo = [store.attach_labels(sample, np.ones((256, 256), bool)) for sample in split.labeled]
    settings = make_settings(ema=0.9, **overrides)
    keras.utils.set_random_seed(0)
    base_model = build_tiny_network(3)
    base_model.get_layer("dropout").rate = 0.0
    network, ema_model = (
        optimize_for_training(base_model, settings.precision, TRAINING_LAYERS) for _ in range(2)
    )
    codec = MaskCodec(split.dataset.classes, settings)
    objective = Objective(network, codec, student, MovingAverage(ema_model, settings.ema))
    return objective, TrainingBatches(split.labeled, pseudo, settings, 0, student)(0)


@pytest.mark.parametrize("source", ["stored", "online", "both"])
def test_padding_is_never_pseudo_labeled(tmp_path, source):
    student = replace(FULL_STUDENT, pseudo_labels=source, threshold=0, strong=False)
    objective, batch = make_student_step(tmp_path, student, zoom=(0.5, 0.5), jitter=(1, 1))
    inputs = []
    call = objective.network.call
    objective.network.call = lambda images, **kw: inputs.append(images) or call(images, **kw)
    outputs = objective(batch, training=True)
    black = ~np.asarray(inputs[-1])[2:].any(-1)
    assert 0.5 < black.mean() < 1
    for values in outputs["pseudo"]:  # so the same mask has mixed the targets and the images
        np.testing.assert_array_equal(np.asarray(values).any(-1), ~black)


def test_the_labeled_tail_has_the_batches_and_the_loss_of_a_control(tmp_path):
    student = replace(FULL_STUDENT, labeled_tail=0.5)
    objective, _ = make_student_step(tmp_path, student, steps=100)
    settings, labeled = objective.codec.settings, load_split(tmp_path).labeled
    batches = TrainingBatches(labeled, labeled, settings, 0, student)
    assert "unlabeled" in batches(49)
    np.testing.assert_equal(batches(50), TrainingBatches(labeled, [], settings, 0)(50))
    assert objective(batches(50), training=True).keys() == {"targets", "outputs"}


@given(seeds)
def test_a_heads_loss_adds_the_pseudo_labels_in_proportion_to_their_crops(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(6, 4, 4, 3)).astype("f")
    one_hot = np.eye(3, dtype="f")[rng.integers(3, size=(6, 4, 4))]
    is_kept = np.float32(rng.random((2, 4, 4, 1)) < 0.7)

    def compute_reference(targets, logits, dice_weight=1):
        p = compute_softmax(logits) * targets.sum(-1, keepdims=True)
        dice = 2 * (p * targets).sum((0, 1, 2)) / (p + targets).sum((0, 1, 2))
        entropy = -np.log(p[targets > 0]).mean()
        return dice_weight * (1 - dice[targets.any((0, 1, 2))].mean()) + 0.5 * entropy

    codec = MaskCodec(make_class_table(3), make_settings(frozen=True, cross_entropy=0.5))
    targets = Targets(one_hot[:4], 1, 1), Targets(one_hot[4:], is_kept, 1)
    expected = compute_reference(one_hot[:4], logits[:4])
    expected += 2 / 4 * compute_reference(is_kept * one_hot[4:], logits[4:], 0.5)
    loss = codec.compute_loss(logits, *targets, StudentSettings())
    assert float(loss) == pytest.approx(expected, rel=1e-4)


def test_no_gradient_flows_through_weights_or_pseudo_labels(tmp_path):
    student = replace(FULL_STUDENT, temperature=1, pseudo_labels="online")
    objective, batch = make_student_step(tmp_path, student)
    weights = [weight.value for weight in objective.network.weights + objective.average.weights]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(weights)
        outputs = objective(batch, training=True)
    assert tape.gradient(outputs["outputs"], weights)[0] is not None
    for values in outputs["pseudo"]:
        assert tape.gradient(values, weights) == [None] * len(weights)


def test_the_weighting_pass_leaves_batch_statistics_unchanged(tmp_path):
    def get_batch_statistics(weighting):
        objective, batch = make_student_step(tmp_path, replace(FULL_STUDENT, weighting=weighting))
        objective(batch, training=True)
        return objective.network.get_layer("norm").get_weights()

    np.testing.assert_equal(get_batch_statistics(True), get_batch_statistics(False))


def test_the_average_follows_the_weights_under_xla_in_mixed_precision(tmp_path):
    student = replace(FULL_STUDENT, pseudo_loss="symmetric")
    overrides = {"precision": "mixed_bfloat16", "learning_rate": 0.1}
    objective, batch = make_student_step(tmp_path, student, **overrides)
    objective.average.decay = 0.3
    objective.compile(build_optimizer(objective.codec.settings), jit_compile=True)
    expected = objective.network.get_weights()
    for step in range(5):
        decay, weights = min(0.3, (1 + step) / (10 + step)), objective.network.get_weights()
        expected = [decay * a + (1 - decay) * w for a, w in zip(expected, weights, strict=True)]
        objective.train_on_batch(batch)
    averages = objective.evaluation_model.get_weights()
    for average, reference in zip(averages, expected, strict=True):
        np.testing.assert_allclose(average, reference, atol=1e-5)
    assert not np.allclose(expected[0], objective.network.get_weights()[0], atol=1e-3)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_the_encoder_rate_scales_the_updates_of_pretrained_weights(name):
    variables = []
    for layer in "encoder_conv", "head":
        with keras.name_scope(layer):
            variables.append(keras.Variable(1.0, name="kernel"))
    settings = make_settings(optimizer=name, encoder_rate=0.1, learning_rate=0.1, weight_decay=2)
    build_optimizer(settings).apply([tf.constant(1.0)] * 2, variables)
    encoder_step, head_step = (1 - float(variable) for variable in variables)
    assert encoder_step == pytest.approx(0.1 * head_step, rel=1e-4) != 0


def test_the_bootstrap_is_paired_and_matches_rescoring():
    rng = np.random.default_rng(0)
    targets = rng.integers(3, size=(30, 200), dtype="u1")
    difficulty = rng.uniform(0, 0.8, (30, 1))
    is_wrong = (rng.random(targets.shape) < difficulty + extra for extra in (0, 0.05))
    first, second = (np.uint8(np.where(mask, (targets + 1) % 3, targets)) for mask in is_wrong)

    def score_images(labels, images=range(30)):
        scores = MaskScorer("abc")
        scores.add_prediction(Prediction(None, labels[images], targets[images]))
        return scores

    counts = [
        np.array([score_images(p, [n]).by_image[0] for n in range(30)]) for p in (first, second)
    ]
    samples = [range(30), *rng.integers(30, size=(500, 30))]
    gains = [
        score_images(first, s).compute_scores()["miou"]
        - score_images(second, s).compute_scores()["miou"]
        for s in samples
    ]
    better, worse = ([image_counts] * 2 for image_counts in counts)  # two identical seeds
    result = compare_counts(better, worse)
    assert result["gain"] == pytest.approx(gains[0])
    assert result["interval"] == pytest.approx(np.quantile(gains, [0.025, 0.975]), abs=0.004)
    assert result["verdict"] == "better"
    assert compare_counts(worse, better)["verdict"] == "worse"
    assert compare_counts(better, better)["verdict"] == "not clearly better"
    assert compare_counts([counts[0][:5]] * 2, [counts[1][:5]] * 2)["verdict"] == "cannot tell"
