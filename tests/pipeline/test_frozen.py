"""Runs with a frozen encoder: their features, pool, resolution and fine-tuning."""

import numpy as np
import pytest
from helpers import (
    load_encoder_weights,
    load_split,
    make_scene,
    make_settings,
    save_image,
    write_dataset,
    write_tiny_encoder,
)
from PIL import Image, ImageDraw
from scipy.ndimage import label

import omni_tf
from omni_tf.config import TrainOptions
from omni_tf.config.recipes import TASK_DEFAULTS
from omni_tf.config.resolution.schedule import StepTiming
from omni_tf.config.settings import StudentSettings
from omni_tf.models import feature_extraction
from omni_tf.models.catalog import build_network, load_pretrained
from omni_tf.models.feature_extraction import build_feature_cache
from omni_tf.models.heads import extract_encoder
from omni_tf.pipeline.preparation import read_split
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.storage.feature_cache import FeatureCache
from omni_tf.storage.request_resolution import build_training_request
from omni_tf.tasks.catalog import build_codec
from omni_tf.training.feature_batches import CropBatches
from omni_tf.training.trainer import Trainer

SMALL_OPTIONS = {"size": "32x48", "batch_size": 4, "precision": "float32"}


@pytest.fixture
def run(data, tmp_path, fake_trainer, tiny_frozen_network):
    omni_tf.train(run=tmp_path / "run", data=data, frozen=True, steps=12, **SMALL_OPTIONS)
    return tmp_path / "run"


@pytest.mark.usefixtures("untraced")
def test_later_models_reuse_cached_features_unless_the_weights_differ(
    run, tmp_path, tiny_frozen_network, monkeypatch
):
    # Unlike the fake, the real trainer reads the features.
    monkeypatch.setattr("omni_tf.pipeline.model_training.Trainer", Trainer)
    monkeypatch.setattr(Device, "precision", "mixed_bfloat16")
    options = SMALL_OPTIONS | {"run": run, "frozen": True, "steps": 5}  # one augmented copy
    omni_tf.train(**options)
    omni_tf.distill(run=run, steps=1)
    monkeypatch.setattr(feature_extraction, "_encoder_cache", {})
    monkeypatch.setattr(
        feature_extraction, "_compile_encoder", lambda *_: pytest.fail("The encoder runs again.")
    )
    omni_tf.train(alpha=0.9, **options)
    omni_tf.suggest(run=run)
    omni_tf.distill(run=run, teachers=["student1", "teacher"], steps=1)
    other = write_tiny_encoder(tmp_path / "other", seed=1, backbone=tiny_frozen_network)
    with pytest.raises(pytest.fail.Exception):
        omni_tf.train(weights=other, **options)


@pytest.mark.usefixtures("untraced")
def test_options_change_a_heads_weight_update(run, fake_trainer, monkeypatch):
    def compute_update(**kwargs):
        # Zoom and rotation apply to the augmented copies, whose count grows with the steps.
        omni_tf.distill(run=run, name="other", overwrite=True, steps=60, **kwargs)
        return fake_trainer.trainers.pop().compute_real_update()

    monkeypatch.setattr("omni_tf.pipeline.model_training._score_model", lambda *_: None)
    options = [{}, {"mix": "none"}, {"strong": True}, {"weighting": True}, {"pool": 2}]
    options += [{"threshold": 0.99}, {"pseudo_labels": "stored"}, {"mix_labeled": "cow"}]
    options += [{"zoom": (2, 2)}, {"rotation": 90}, {"jitter": (1, 1)}]
    results = [compute_update(**kwargs) for kwargs in options]
    pairs = zip(options, results, strict=True)
    assert [kwargs for kwargs, result in pairs if results.count(result) > 1] == []


def test_crops_hold_the_features_and_labels_of_the_same_pixels(tmp_path):
    """In tiles of larger images, with features that are just each token's first pixel."""
    split = load_split(write_dataset(tmp_path / "data", (200, 330), train=3, val=1), size=None)
    settings = make_settings(
        frozen=True, plan="full", size=None, crop=(160, 176), steps=12, jitter=(1, 1)
    )
    cache = FeatureCache(lambda image: image[::16, ::16].astype(np.float16), "corners", 3)
    student = StudentSettings(unlabeled_share=0.5)
    codec = build_codec(split.dataset.classes, settings)
    batches = CropBatches(cache, split.labeled, split.labeled, codec, 0, student)
    for step in range(20):
        for sub_batch in batches(step).values():
            assert sub_batch["images"].shape == (2, 128, 128, 3)
            np.testing.assert_array_equal(sub_batch["features"], sub_batch["images"][:, ::16, ::16])
            is_labeled = sub_batch["labels"] != 255
            by_color = sub_batch["images"].argmax(-1)  # each class is brightest in one channel
            assert (by_color == sub_batch["labels"])[is_labeled].mean() > 0.95
    np.testing.assert_equal(batches(3), batches(3))
    shards = [
        CropBatches(cache, split.labeled, split.labeled, codec, 0, student, (host, 2))(3)
        for host in range(2)
    ]
    for key, full_batch in batches(3)["unlabeled"].items():
        np.testing.assert_array_equal(
            np.concatenate([h["unlabeled"][key] for h in shards]), full_batch
        )


def test_the_cache_keeps_its_budget_and_repairs_corrupt_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path))
    monkeypatch.setenv("OMNI_TF_CACHE_GB", str(3.5 * (2 * 3 * 3 * 2 + 4) / 1e9))
    images, calls = [make_scene(seed)[0] for seed in range(6)], []

    def encode_image(image):
        calls.append(1)
        return image[::16, ::16].astype(np.float16)

    first = FeatureCache(encode_image, "corners", 3)
    files = [first.pin_features(image) for image in images[:3]]
    first.get_features(images[3])  # the cache is full, and pinned entries are not evicted
    assert set(first.directory.iterdir()) == set(files)
    with pytest.raises(UserError, match=r"holds 3\. Raise OMNI_TF_CACHE_GB"):
        first.reserve_capacity(4, (32, 48))

    second = FeatureCache(encode_image, "corners", 3)
    second.pin_features(images[0]), second.pin_features(images[4]), second.pin_features(images[5])
    assert len(list(first.directory.iterdir())) == 3 and files[0].exists() and len(calls) == 6
    evicted = first.map_features(files[1], (32, 48), lambda: images[1])
    np.testing.assert_array_equal(evicted, images[1][::16, ::16])
    files[0].write_bytes(bytes(files[0].stat().st_size))  # as after a power failure
    np.testing.assert_array_equal(second.get_features(images[0]), images[0][::16, ::16])


@pytest.mark.usefixtures("tiny_encoder")
def test_features_depend_on_the_precision():
    network = build_network("dinov2", "small", 0, 3)
    load_pretrained(network, "small", None)
    float32_features, bfloat16_features = (
        build_feature_cache(network, precision).get_features(make_scene(0)[0])
        for precision in ("float32", "mixed_bfloat16")
    )
    assert 0 < np.abs(float32_features - bfloat16_features).mean() < 0.05


@pytest.mark.usefixtures("tiny_frozen_network", "untraced")
@pytest.mark.parametrize("unlabeled", [pytest.param(0, marks=pytest.mark.slow), 4])
def test_with_enough_time_it_fine_tunes_and_a_repeat_keeps_the_schedule(
    unlabeled, tmp_path, fake_trainer, monkeypatch, capsys
):
    data = write_dataset(tmp_path / "data", train=4, val=2, unlabeled=unlabeled)
    kwargs = {"run": tmp_path / "run", "data": data, "minutes": 10, **SMALL_OPTIONS}
    fake_trainer.timing = StepTiming(0, 1e-3, 1e-3)
    monkeypatch.setattr("omni_tf.config.resolution.schedule.CPU_SEEDS", 1)
    monkeypatch.setattr("omni_tf.config.resolution.schedule.BUDGET_SCALES", [1])
    monkeypatch.setattr("omni_tf.config.resolution.schedule.MIN_TUNING_STEPS", 3)
    monkeypatch.setattr("omni_tf.config.resolution.schedule.MAX_TUNING_STEPS", 3)
    omni_tf.run(**kwargs)
    starts = {
        m.name: m.spec.start and m.spec.start["name"]
        for m in RunDirectory(kwargs["run"]).list_models()
    }
    students = {"student1": "teacher", "control1": "teacher"}
    students |= {"student2": "student1", "control2": "control1"}
    assert starts == {"teacher": None} | (students if unlabeled else {"teacher2": "teacher"})
    trainer = fake_trainer.trainers[-1]
    trainer.compute_real_update()
    tuned = np.concatenate(extract_encoder(trainer.network).get_weights(), axis=None)
    assert 0 < np.abs(tuned - load_encoder_weights(kwargs["run"], "teacher")).max() < 1e-3

    capsys.readouterr()
    fake_trainer.timing = StepTiming(99, 99, 99)
    omni_tf.run(**kwargs)
    assert capsys.readouterr().out.count("already trained") == len(starts)

    fake_trainer.timing = StepTiming(0, 1e-3, 1e-3)
    omni_tf.run(**kwargs, overwrite=True, seed=1)
    seeds = {
        model.name: model.spec.settings.seed for model in RunDirectory(kwargs["run"]).list_models()
    }
    assert seeds == dict.fromkeys(starts, 1)


@pytest.mark.usefixtures("fake_trainer", "tiny_frozen_network")
def test_a_large_pool_is_sampled_before_it_is_decoded(tmp_path, monkeypatch, capsys):
    data = write_dataset(tmp_path / "data", train=4, val=1, unlabeled=60)
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    defaults = TASK_DEFAULTS["segmentation"]
    monkeypatch.setitem(TASK_DEFAULTS, "segmentation", defaults._replace(pool_sizes=(6, 6)))
    monkeypatch.setattr("omni_tf.training.feature_batches.MIN_POOL_SIZE", 1)
    omni_tf.run(run=tmp_path / "run", data=data, steps=1, control=False, **SMALL_OPTIONS)
    output = capsys.readouterr().out
    assert "60 without" in output and "takes 6 of the 60 unlabeled images, evenly spread" in output
    assert len(list(tmp_path.glob("cache/images-*/*/*"))) == 4 + 1 + 6
    omni_tf.distill(run=tmp_path / "run", precision="float32")
    assert "student1  is already trained" in capsys.readouterr().out
    omni_tf.distill(run=tmp_path / "run", keep=3)  # which chooses among all
    rows = read_json(tmp_path / "run/student2/selection.json")
    assert (len(rows), sum(row["kept"] for row in rows)) == (60, 3)


@pytest.mark.usefixtures("fake_trainer")
def test_without_weights_only_the_demo_continues(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"--weights DIR.*--model unet"):
        omni_tf.run(run=tmp_path / "run", data=data)
    monkeypatch.setenv("OMNI_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "omni_tf.datasets.readers.demo.directories.SPLIT_SIZES", {"train": 6, "val": 1, "test": 1}
    )
    omni_tf.run(run=tmp_path / "demo", data="demo", steps=1)
    assert "The demo goes on with a U-Net" in capsys.readouterr().out
    assert RunDirectory(tmp_path / "demo").get_best_model().spec.settings.model == "unet"


@pytest.mark.parametrize(("width", "frozen"), [(3, True), (3, None), (60, True)])
def test_thin_labels_get_tiles_and_stay_connected(width, frozen, tmp_path):
    for seed, size in enumerate([(4000, 3000), (4000, 3000), (3000, 4000)]):
        mask = Image.new("L", size)
        ImageDraw.Draw(mask).line([(100, 200 + 300 * seed), (2900, 1700)], 1, width)
        save_image(tmp_path / f"masks/{seed}.png", mask, compress_level=1)
        save_image(
            tmp_path / f"images/{seed}.jpg", mask.point(lambda v, seed=seed: 70 * seed + 99 * v)
        )
    (tmp_path / "classes.txt").write_text("wall\ncrack")
    options = TrainOptions(run=tmp_path / "run", data=tmp_path, frozen=frozen)
    geometry, split = read_split(options, build_training_request(options))
    assert bool(geometry.crop) == any("crack would be" in n for n in split.notes) == (width == 3)
    assert [label(sample.ground_truth(), np.ones((3, 3)))[1] for sample in split.labeled] == [1, 1]
