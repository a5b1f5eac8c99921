"""Reading Cityscapes and other TFDS datasets, and scoring as cityscapesScripts does."""

import numpy as np
import pytest
import tensorflow_datasets as tfds
from cityscapes_data import COUNTS, SIZE, make_street, parse_seed, write_tree, write_zips
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from cityscapesscripts.helpers.labels import id2label, trainId2label
from helpers import PROJECT, load_split, save_image
from PIL import Image

import omni_tf
import tfds_cityscapes
from omni_tf.datasets import cityscapes
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.readers.catalog import open_dataset, open_datasets
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("tiny_network")

TRAIN_IDS = np.uint8([id2label[n].trainId for n in range(34)])
FAST_OPTIONS = {"width": 8, "size": "32x64", "steps": 40, "batch_size": 4, "learning_rate": 0.1}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where TFDS looks for manual downloads
    return write_tree(tmp_path / "tree")


def test_the_class_table_is_the_official_one():
    for train_id, actual in enumerate(cityscapes.CLASSES):
        label = trainId2label[train_id]
        size = official.args.avgClassSize.get(label.name, 0)
        assert actual == (label.id, label.name, label.category, label.color, size)


def test_the_tfds_example_in_the_manual_runs(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("CITYSCAPES_DATASET", str(tree))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    page, namespace = (PROJECT / "docs/cityscapes.md").read_text("utf-8"), {}
    exec(page.partition("```python")[2].partition("```")[0], namespace)
    assert len(namespace["train"]) == COUNTS["train"]


def load_tfds_splits(directory, config, data_dir):
    options = {"download_config": tfds.download.DownloadConfig(manual_dir=directory)}
    name = f"{tfds_cityscapes.Builder.name}/{config}"
    splits = tfds.load(name, data_dir=data_dir, download_and_prepare_kwargs=options)
    return {split: list(tfds.as_numpy(examples)) for split, examples in splits.items()}


@pytest.mark.parametrize(
    ("zipped", "config"), [(True, "512x256_nearest"), (False, "full"), (True, "full_coarse")]
)
def test_the_builder_reads_zips_and_trees(tree, tmp_path, capsys, zipped, config):
    directory = write_zips(tree, tmp_path / "zips") if zipped else tree
    before = sorted(directory.rglob("*"))
    splits = load_tfds_splits(directory, config, tmp_path / "tfds")
    assert sorted(directory.rglob("*")) == before
    assert not list((tmp_path / "tfds").rglob("*.png"))
    assert {split: len(examples) for split, examples in splits.items()} == COUNTS
    assert "Skipped troisdorf_000000_000073" in capsys.readouterr().out

    def resize_pixels(pixels):
        size = (512, 256) if "512" in config else SIZE[::-1]
        return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)

    labeled = ["train", "val", *["train_extra"] * ("coarse" in config)]
    for split, examples in splits.items():
        for example in examples:
            image, label_ids, instances = make_street(parse_seed(example["image_id"]))
            np.testing.assert_array_equal(example["image"], resize_pixels(image))
            assert example["has_label_ids"] == example["has_instance_ids"] == (split in labeled)
            if split in labeled:
                np.testing.assert_array_equal(
                    example["label"][..., 0], resize_pixels(TRAIN_IDS[label_ids])
                )
                np.testing.assert_array_equal(example["label_ids"][..., 0], label_ids)
                np.testing.assert_array_equal(example["instance_ids"][..., 0], instances)
            else:
                assert (example["label"] == 255).all()


def test_missing_downloads_are_reported(tree, tmp_path, monkeypatch):
    instructions = r"leftImg8bit_trainvaltest\.zip and gtFine_trainvaltest\.zip.*CITYSCAPES_DATASET"
    with pytest.raises(UserError, match=instructions):
        open_dataset("cityscapes")
    with pytest.raises(UserError, match=instructions):
        load_tfds_splits(tmp_path / "nothing", "full", tmp_path / "tfds")
    zips = write_zips(tree, tmp_path / "zips")
    monkeypatch.setenv("CITYSCAPES_DATASET", str(zips))
    (zips / "gtFine_trainvaltest.zip").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"gtFine_trainvaltest\.zip is truncated"):
        open_dataset("cityscapes")
    (zips / "gtFine_trainvaltest.zip").unlink()
    with pytest.raises(UserError, match="lacks the training images or their fine masks"):
        open_dataset("cityscapes")


def test_a_tree_is_read_without_copying_with_published_lists(tree):
    stem = "train/bad-honnef/bad-honnef_000000_000003"
    line = f"leftImg8bit/{stem}_leftImg8bit.png gtFine/{stem}_gtFine_labelTrainIds.png"
    (tree / "list.txt").write_text(f"{line}\naachen_000000_000004")
    split = load_split(tree, "list.txt", SIZE)
    assert split.problems == []
    assert [parse_seed(sample.name) for sample in split.labeled] == [4, 3]
    assert (len(split.val), len(split.test)) == (4, 0)
    assert len(load_unlabeled_pool(split).samples) == 6 + 3
    np.testing.assert_array_equal(split.labeled[1].labels(), TRAIN_IDS[make_street(3)[1]])
    assert "the image is black" in split.notes[0]


def test_changed_downloads_invalidate_the_cached_export(tree, monkeypatch):
    monkeypatch.setenv("CITYSCAPES_DATASET", str(tree))
    assert len(open_datasets(None).unlabeled) == 3
    next(tree.glob("leftImg8bit/train_extra/aachen/*")).unlink()
    save_image(next(tree.glob("gtFine/val/*/*000008_gtFine_labelIds.png")), make_street(99)[1])
    split = load_split("cityscapes")
    assert len(split.dataset.unlabeled) == 2
    np.testing.assert_array_equal(
        split.val[0].ground_truth.read_full_size(), TRAIN_IDS[make_street(99)[1]]
    )


def compute_official_scores(tree, predictions, monkeypatch):
    monkeypatch.setattr(np, "in1d", lambda a, b: np.isin(a, b).ravel(), raising=False)
    monkeypatch.setattr(official.args, "quiet", True)
    monkeypatch.setattr(official.args, "JSONOutput", False)
    mask_paths = sorted(tree.glob("gtFine/val/*/*labelIds.png"), key=parse_seed)
    files = (sorted(map(str, paths), key=parse_seed) for paths in (predictions, mask_paths))
    return official.evaluateImgLists(*files, official.args)


def assert_equal_to_official(actual, reference):
    for key, mean, reference_key, reference_mean in (
        ("iou", "miou", "classScores", "averageScoreClasses"),
        ("iiou", "mean_iiou", "classInstScores", "averageScoreInstClasses"),
        ("category_iou", "mean_category_iou", "categoryScores", "averageScoreCategories"),
        ("category_iiou", "mean_category_iiou", "categoryInstScores", "averageScoreInstCategories"),
    ):
        expected = {name: v for name, v in reference[reference_key].items() if not np.isnan(v)}
        defined = {name: v for name, v in actual[key].items() if v is not None}
        assert defined == pytest.approx(expected, abs=1e-9)
        assert 0 < actual[mean] == pytest.approx(reference[reference_mean], abs=1e-9)


@pytest.mark.parametrize("encoding", ["labelIds", "trainIds", "colors"])
def test_saved_predictions_score_as_in_cityscapesscripts(tree, tmp_path, monkeypatch, encoding):
    rng = np.random.default_rng(0)
    for seed in range(8, 12):
        ids = np.where(rng.random(SIZE) < 0.6, make_street(seed)[1], make_street(seed + 50)[1])
        if encoding != "labelIds":
            ids[TRAIN_IDS[ids] == 255] = 0
        colors = np.uint8([id2label[n].color for n in range(34)])
        name = f"{('aachen', 'bad-honnef')[seed % 2]}_000000_{seed:06}_leftImg8bit_pred.png"
        save_image(tmp_path / "ids" / name, ids)
        pixels = {"labelIds": ids, "trainIds": TRAIN_IDS[ids], "colors": colors[ids]}[encoding]
        save_image(tmp_path / "saved" / name, pixels)
    metrics = omni_tf.evaluate(run=tmp_path / "none", data=tree, predictions=tmp_path / "saved")
    reference = compute_official_scores(tree, (tmp_path / "ids").iterdir(), monkeypatch)
    assert_equal_to_official(metrics["models"]["predictions"], reference)


def test_a_run_from_zips_matches_the_official_scores_at_any_batch_size(tree, tmp_path, monkeypatch):
    for seed in range(8, 12):  # the submission then contains the predictions for val
        name = f"leftImg8bit/test/ulm/ulm_000000_{seed:06}_leftImg8bit.png"
        save_image(tree / name, make_street(seed)[0])
    monkeypatch.setenv("CITYSCAPES_DATASET", str(write_zips(tree, tmp_path / "zips")))
    run = tmp_path / "run"
    omni_tf.train(run=run, **FAST_OPTIONS)
    omni_tf.distill(run=run, steps=2, views=1)
    assert len(list(run.glob("student1/pseudo_labels/**/*Img8bit.png.png"))) == 3
    omni_tf.evaluate(run=run, submission=tmp_path / "submission")
    files = list((tmp_path / "submission").glob("*.png"))
    assert len(files) == 2 + 4
    assert {(image.mode, image.size) for image in map(Image.open, files)} == {("L", SIZE[::-1])}
    reference = compute_official_scores(tree, (tmp_path / "submission").glob("ulm*"), monkeypatch)
    for batch_size in 1, 3:
        metrics = omni_tf.evaluate(run=run, models=["teacher"], batch_size=batch_size)
        assert metrics["split"] == "val"
        assert_equal_to_official(metrics["models"]["teacher"], reference)
    with pytest.raises(UserError, match="placeholders"):
        omni_tf.evaluate(run=run, split="test")
    with pytest.raises(UserError, match="'full_size': True"):
        omni_tf.distill(run=run, size="512x1024")


@pytest.mark.usefixtures("untraced")
def test_the_thesis_recipe_has_a_custom_split_and_a_background_class(tree, tmp_path):
    examples = [Example(str(n), tmp_path / f"{n}.png") for n in range(3475)]
    subsets = cityscapes.build_thesis_split(examples)
    assert [len(subset) for subset in subsets] == [2416, 704, 352]
    assert len({example for subset in subsets for example in subset}) == 3472

    run = tmp_path / "run"
    omni_tf.train(run=run, data=tree, recipe="thesis", **FAST_OPTIONS | {"steps": 1})
    record = RunDirectory(run).read_data_record()
    assert (len(record["train"]), len(record["val"])) == (8, 2)
    assert record["classes"][19:] == ["background"]
    metrics = omni_tf.evaluate(run=run)
    assert (metrics["split"], metrics["images"]) == ("test", 1)
    with pytest.raises(UserError, match="trains on official val"):
        omni_tf.evaluate(run=run, data=tree)


class Patches(tfds.core.GeneratorBasedBuilder):
    """Like oxford_iiit_pet, its masks count from 1 and its classes have no names."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        mask = tfds.features.Image(shape=(None, None, 1))
        features = {"image": tfds.features.Image(), "segmentation_mask": mask, "label": np.int64}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(range(5)), "test": self._generate_examples([9])}

    def _generate_examples(self, seeds):
        for seed in seeds:
            image, ids, _ = make_street(seed)
            yield seed, {"image": image, "segmentation_mask": 1 + ids[..., None] % 3, "label": 0}


@pytest.mark.usefixtures("untraced")
def test_another_tfds_dataset_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    split = load_split("tfds:patches", size=SIZE)
    assert split.dataset.classes.names == ["class 1", "class 2", "class 3"]
    np.testing.assert_array_equal(split.test[0].labels(), make_street(9)[1] % 3)
    omni_tf.train(run=tmp_path / "run", data="tfds:patches", **FAST_OPTIONS | {"steps": 1})
    assert omni_tf.evaluate(run=tmp_path / "run")["split"] == "test"
    for name, message in ("mnist", "one Image feature"), ("no_such_set", "not found"):
        with pytest.raises(UserError, match=message):
            open_dataset(f"tfds:{name}")
