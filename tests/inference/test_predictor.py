import keras
import numpy as np
import pytest
from helpers import (
    build_tiny_network,
    load_split,
    make_class_table,
    make_scene,
    make_settings,
    save_image,
    write_dataset,
)
from hypothesis import given
from hypothesis import strategies as st
from model_helpers import apply_pillow_jitter
from PIL import Image

from omni_tf.config import DistillOptions
from omni_tf.config.recipes import RECIPES
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.stages import resolve_student_stage
from omni_tf.config.settings import Views
from omni_tf.datasets.tiles import compute_tiles
from omni_tf.inference.ensemble import sample_view_parameters
from omni_tf.inference.predictor import Predictor
from omni_tf.pipeline.pseudo_labels import select_rows
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import derive_seed
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.segmentation.codec import MaskCodec
from omni_tf.tasks.segmentation.predictor import _compile_upsampler


@pytest.fixture(scope="module")
def networks():
    keras.utils.set_random_seed(0)
    return [build_tiny_network(3), build_tiny_network(3)]


def make_predictor(networks, precision="float32", **settings):
    codec = MaskCodec(make_class_table(), make_settings(**settings))
    return Predictor(networks, codec, precision=precision)


def resize_bilinear(array, size):
    channels = [Image.fromarray(channel) for channel in np.moveaxis(np.float32(array), -1, 0)]
    return np.dstack(
        [channel.resize(size[::-1], Image.Resampling.BILINEAR) for channel in channels]
    )


def predict_reference(networks, sample, views):
    """Return probabilities by (network, view), one image at a time with Pillow's jitter."""
    view_parameters = list(
        zip(*sample_view_parameters(views, derive_seed(sample.digest)), strict=True)
    )

    def predict(network, flip, factors):
        order = -1 if flip else 1
        view = apply_pillow_jitter(np.asarray(sample.read_pixels()), factors)[:, ::order]
        return np.asarray(network(np.float32(view[None])))[0][:, ::order]

    return np.array([[predict(n, *view) for view in view_parameters] for n in networks])


@pytest.mark.parametrize("teacher_count", [1, 2])
@pytest.mark.parametrize("views", [Views(), RECIPES["thesis"].views, Views(3, jitter=(0.5, 2))])
def test_labels_and_uncertainties_match_a_reference_loop(data, networks, teacher_count, views):
    samples = load_split(data).labeled
    teachers = networks[:teacher_count]
    for label in make_predictor(teachers).predict_pseudo_labels(samples, views):
        p = predict_reference(teachers, label.sample, views)
        assert (label.values[..., 0] == p.mean((0, 1)).argmax(-1)).mean() > 0.998
        np.testing.assert_allclose(label.values[..., 1], 255 * p.mean((0, 1)).max(-1), atol=1.5)
        assert label.aleatoric == pytest.approx(p.mean(0).var(0).sum(-1).mean(), rel=0.01, abs=1e-9)
        assert label.epistemic == pytest.approx(p.mean(1).var(0).sum(-1).mean(), rel=0.01, abs=1e-9)


def test_a_scaled_view_is_upsampled_predicted_and_downsampled(data, networks):
    sample = load_split(data).labeled[0]
    large = resize_bilinear(sample.read_pixels(), (64, 96))
    p = np.asarray(networks[0](large[None]))[0].reshape(32, 2, 48, 2, 3).mean((1, 3))
    (result,) = make_predictor(networks[:1]).iter_predictions([sample], Views(1, (2.0,)))
    assert result.soft_intersection == pytest.approx(
        p[result.ground_truth[..., None] == range(3)].sum(), rel=1e-5
    )
    assert (result.labels == p.argmax(-1)).mean() > 0.998


def test_predictions_are_made_at_each_masks_original_size(data, networks, monkeypatch):
    monkeypatch.setattr("omni_tf.tasks.segmentation.predictor.MAX_BLOCK_SIZE", (40, 50))
    for seed, size in (8, (96, 144)), (9, (90, 45)):
        for subdirectory, pixels in zip(("images", "masks"), make_scene(seed, size), strict=True):
            save_image(data / "test" / subdirectory / f"{seed}.png", pixels)
    samples = load_split(data).test
    assert {sample.working_size for sample in samples} == {(32, 48), (32, 16)}
    for result in make_predictor(networks[:1]).iter_predictions(samples, Views()):
        padded = np.zeros((1, 32, 48, 3), "f")
        width = result.sample.working_size[1]
        padded[0, :, :width] = result.sample.read_pixels()
        p = resize_bilinear(
            np.asarray(networks[0](padded))[0, :, :width], result.ground_truth.shape
        )
        assert (result.labels == p.argmax(-1)).mean() > 0.999
        assert result.soft_intersection == pytest.approx(
            p[result.ground_truth[..., None] == range(3)].sum(), 1e-5
        )


@given(st.tuples(st.integers(1, 200), st.integers(1, 200)), st.sampled_from([16, 32, 64]))
def test_tiles_cover_each_pixel_once_away_from_their_inner_edges(working_size, side):
    coverage = np.zeros(working_size, int)
    for tile in compute_tiles(working_size, (side, side)):
        coverage[tile[0].core, tile[1].core] += 1
        for span in tile:
            assert span.source.stop - span.source.start <= side
            assert span.source.start == 0 or span.relative_core.start >= side // 8
    assert (coverage == 1).all()


def test_each_selection_keeps_the_expected_images():
    rows = [{"name": str(n), "aleatoric": n, "epistemic": -n} for n in range(20)]

    def select_indices(method, seed=0):
        return [int(row["name"]) for row in select_rows(rows, method, 4, seed) if row["kept"]]

    assert select_indices("aleatoric") == [0, 1, 2, 3]
    assert select_indices("epistemic") == [16, 17, 18, 19]
    assert len(select_indices("random")) == 4
    assert select_indices("random") == select_indices("random") != select_indices("random", seed=1)


def resolve_stage(recipe, **options):
    context = TrainingContext("segmentation", 6, Device())
    return resolve_student_stage(DistillOptions(**options), context, make_settings(recipe))


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("thesis", {}, ("aleatoric", 13_888)),
        ("thesis", {"keep": "all"}, ("none", 19_984)),
        ("default", {}, ("none", 19_984)),
        ("default", {"keep": 5}, ("aleatoric", 5)),
        ("default", {"select": "random"}, ("random", 13_888)),
    ],
)
def test_selection_defaults(recipe, options, expected):
    stage = resolve_stage(recipe, **options)
    assert (stage.select, stage.count_kept_images(19_984)) == expected


def test_impossible_selections_are_rejected():
    with pytest.raises(UserError, match="--keep 9 is more than the 5"):
        resolve_stage("default", keep=9).count_kept_images(5)
    with pytest.raises(UserError, match="compares views"):
        resolve_stage("thesis", views=1)


def test_tiled_and_untiled_predictions_match(tmp_path, networks):
    samples = load_split(write_dataset(tmp_path, (70, 100), train=2, val=1), size=None).labeled
    untiled = make_predictor(networks[:1], size=(70, 100))
    tiled = make_predictor(networks[:1], size=None, crop=(32, 48))
    inner = np.s_[:-1, :-1]  # only the whole image has padding past its last row and column
    for method, attribute in (
        (Predictor.predict_pseudo_labels, "values"),
        (Predictor.iter_predictions, "labels"),
    ):
        results = (method(predictor, samples, Views()) for predictor in (untiled, tiled))
        for first, second in zip(*results, strict=True):
            assert (getattr(first, attribute) == getattr(second, attribute))[inner].mean() > 0.9999


def test_labeling_and_scoring_compile_with_xla_in_half_precision(data, networks, monkeypatch):
    samples, views = load_split(data).val, Views(4, (1.0, 1.5), (1, 1.2))

    def run_inference(**settings):
        predictor = make_predictor(networks, **settings)
        labels = [p.labels for p in predictor.iter_predictions(samples, Views())]
        soft_labels = [p.values for p in predictor.predict_pseudo_labels(samples, views, True)]
        return np.array(labels), np.array(soft_labels)

    float32_results = run_inference()
    monkeypatch.setattr(
        "omni_tf.tasks.segmentation.predictor._compile_upsampler", _compile_upsampler.__wrapped__
    )
    for module in "runtime.backend", "inference.predictor":
        monkeypatch.setattr(f"omni_tf.{module}.get_device", lambda: Device("", 1, 7.5))
    float16_results = run_inference(precision="mixed_float16")
    for expected, actual in zip(float32_results, float16_results, strict=True):
        assert (np.abs(np.int32(expected) - actual) <= (expected > 2)).mean() > 0.99
