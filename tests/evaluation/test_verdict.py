"""Cross-validation, several seeds, and the coverage of the confidence interval."""

import numpy as np
import pytest
from dataset_helpers import add_example, make_photo
from helpers import FAST_OPTIONS, make_scene, save_image, write_dataset
from PIL import Image, ImageOps
from report_helpers import ReportPage
from scipy import stats

import omni_tf
from omni_tf.config import TrainOptions
from omni_tf.datasets.classes import ClassTable, Label
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.holdout import assign_folds
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.datasets.split import split_dataset
from omni_tf.evaluation.verdict import compare_counts
from omni_tf.pipeline import hosts, model_training
from omni_tf.report import images
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.catalog import get_task


def make_counts(scores):
    """Return counts for one class, with which each image has this score."""
    return np.stack([scores, np.ones_like(scores)], axis=1)[..., None]


def get_sample_names(data):
    return {sample.name for sample in (*data.labeled, *data.pseudo_labeled, *data.val)}


def measure_significance_rate(trial):
    """Return the fraction of 200 trials in which one side is called better or worse."""
    rng = np.random.default_rng(0)
    return np.mean([trial(rng)["verdict"] in ("better", "worse") for _ in range(200)])


@pytest.mark.parametrize(("seed_std", "image_std"), [(0.05, 0.001), (0.01, 0.05), (0, 0.05)])
def test_noise_is_rarely_significant(seed_std, image_std, monkeypatch):
    monkeypatch.setattr("omni_tf.evaluation.verdict.RESAMPLE_COUNT", 200)

    def simulate_model(rng, gain=0.0, folds=1):
        seed_noise = rng.normal(0, seed_std, folds).repeat(20 // folds)
        return make_counts(0.5 + gain + seed_noise + rng.normal(0, image_std, 20))

    def compare_seeds(rng, count=2, gain=0.0):
        return compare_counts(
            *([simulate_model(rng, offset) for _ in range(count)] for offset in (gain, 0))
        )

    def compare_folds(rng, gain=0.0):
        folds = np.arange(20).reshape(4, 5).tolist()
        return compare_counts(
            [simulate_model(rng, gain, 4)], [simulate_model(rng, 0, 4)], folds=folds
        )

    assert measure_significance_rate(compare_seeds) <= 0.08
    assert measure_significance_rate(compare_folds) <= 0.08
    assert measure_significance_rate(lambda rng: compare_seeds(rng, gain=0.4)) > 0.9
    assert measure_significance_rate(lambda rng: compare_folds(rng, gain=0.3)) > 0.9
    assert measure_significance_rate(lambda rng: compare_seeds(rng, count=1, gain=0.4)) == 0


def test_the_interval_is_a_t_interval_with_one_variance_source():
    rng = np.random.default_rng(0)
    first, second = rng.uniform(0.5, 0.6, (2, 3))
    result = compare_counts(
        *([make_counts(np.full(12, s)) for s in side] for side in (first, second))
    )
    assert result["interval"] == pytest.approx(stats.ttest_ind(first, second).confidence_interval())

    first, second = rng.uniform(0.5, 0.6, (2, 12))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert compare_counts([make_counts(first)], [make_counts(second)])["interval"] == pytest.approx(
        expected, abs=2e-3
    )
    # Ten frames of each scene carry no more information than one.
    videos, units = (
        [[make_counts(scores.repeat(10))] for scores in (first, second)],
        np.arange(120).reshape(12, 10),
    )
    assert compare_counts(*videos, units.tolist())["interval"] == pytest.approx(expected, abs=2e-3)


def test_folds_keep_tiles_together_and_split_a_video_into_segments(tmp_path):
    def get_fold_stems(root):
        split = split_dataset(open_dataset(root), Resolution((32, 48)), create_val=False)
        return [[name[7:-4] for name in fold] for fold in assign_folds(split.labeled, 4)]

    for n in range(20):
        add_example(
            tmp_path / "video",
            f"{n}.png",
            make_photo(0, (96, 288)).crop((2 * n, 0, 2 * n + 144, 96)),
        )
        add_example(tmp_path / "tiles", f"{'abcde'[n % 5]}_tile{n}.png", make_photo(n))
    assert (
        sorted(sorted(map(int, fold)) for fold in get_fold_stems(tmp_path / "video"))
        == np.arange(20).reshape(4, 5).tolist()
    )
    source_counts = [len({name[0] for name in fold}) for fold in get_fold_stems(tmp_path / "tiles")]
    assert sorted(source_counts) == [1, 1, 1, 2]


@pytest.mark.usefixtures("fake_trainer")
def test_cross_validation_scores_each_label_by_a_model_that_never_trained_on_it(
    tmp_path, monkeypatch, capsys
):
    data, run = write_dataset(tmp_path / "data", top=12, unlabeled=4), tmp_path / "run"
    save_image(data / "unlabeled/copy.png", ImageOps.flip(Image.open(data / "images/0.png")))
    save_image(data / "masks/5.png", (make_scene(5)[1] + 1) % 3)  # a labeling mistake
    seen, original_fit = {}, model_training.fit_model

    def record_fit(model, network, data, *rest):
        seen[model.path] = get_sample_names(data)
        original_fit(model, network, data, *rest)

    monkeypatch.setattr("omni_tf.pipeline.model_training.fit_model", record_fit)
    options = FAST_OPTIONS | {"run": run, "data": data, "views": 1, "student_steps": 2}
    metrics = omni_tf.run(folds=2, **options)
    output, record = capsys.readouterr().out, RunDirectory(run).read_data_record()
    assert output.index("cross-validates in 2 folds") < output.index("teacher: step")
    assert len(record["train"]) == 12 and record["val"] == {}
    assert sorted(sum(record["folds"], [])) == sorted(record["train"])  # noqa: RUF017
    assert record["train"].keys() | {"unlabeled/copy.png"} <= seen[run / "student1"]
    for fold, names in zip(RunDirectory(run).list_folds(), record["folds"], strict=True):
        scored = set(names) | ({"unlabeled/copy.png"} if "images/0.png" in names else set())
        assert [seen[model.path] & scored for model in fold.list_models()] == [set()] * 3
    assert (
        len({fold.list_models()[0].spec.settings.seed for fold in RunDirectory(run).list_folds()})
        == 2
    )

    joined = []
    with monkeypatch.context() as patch:  # another host, before anything has trained
        patch.setattr("omni_tf.pipeline.hosts.fit_model", lambda *args: joined.append(args[2]))
        patch.setattr(RunDirectory, "has_training_state", False)
        for path in seen:
            hosts._join_training(path, TrainOptions())
    assert list(map(get_sample_names, joined)) == list(seen.values())

    row = metrics["comparisons"][1]
    assert (metrics["split"], metrics["images"], row["seeds"]) == ("cross-validation", 12, 2)
    assert row["interval"][0] <= row["gain"] <= row["interval"][1]
    scores = {name: entry["miou"] for name, entry in metrics["models"].items()}
    assert scores == pytest.approx(
        {m.name: m.val_score for m in RunDirectory(run).list_finished_models()}
    )
    assert metrics["best_on_val"] == max(scores, key=scores.get) == omni_tf.load(run=run).model.name
    assert metrics["doubtful"][0] == "images/5.png" and "Labels to check" in ReportPage(run).texts

    seen.clear()
    assert omni_tf.run(**options) == metrics and not seen
    with pytest.raises(UserError, match="other data"):
        omni_tf.run(folds=0, **options)
    omni_tf.distill(run=run, steps=1, views=1)
    assert len(seen) == 3 and "student2" in omni_tf.evaluate(run=run, models="student2")["models"]
    next_metrics = omni_tf.run(
        **options | {"run": tmp_path / "next", "from_run": run, "control": False}
    )
    assert next_metrics["earlier"]["scores"]["miou"] == pytest.approx(
        RunDirectory(run).get_best_model().val_score
    )
    omni_tf.train(run=run, overwrite=True, labeled=4, **FAST_OPTIONS | {"steps": 1})
    assert not list(run.glob(".folds/*"))


@pytest.mark.usefixtures("fake_trainer", "tiny_frozen_network")
def test_heads_cross_validate_by_default_only_where_too_little_is_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr("omni_tf.pipeline.run.DEFAULT_FOLDS", 2)
    for name, counts in {"few": {"top": 10}, "enough": {"train": 4, "val": 10}}.items():
        data = write_dataset(tmp_path / name, **counts)
        notes = " ".join(omni_tf.check(run=tmp_path / f"run-{name}", data=data)["notes"])
        metrics = omni_tf.run(run=tmp_path / f"run-{name}", data=data, steps=2, size="32x48")
        assert metrics["split"] == ("cross-validation" if name == "few" else "val")
        assert ("`run` cross-validates and trains on all 10" in notes) == (name == "few")


@pytest.mark.usefixtures("fake_trainer")
def test_seeds_are_pooled_and_one_score_chooses(copied_run):
    metrics = omni_tf.run(run=copied_run, views=2, seeds=2, **FAST_OPTIONS)
    scores = {name: entry["miou"] for name, entry in metrics["models"].items()}
    row = metrics["comparisons"][1]
    assert row["models"] == ["student1", "student1-seed2", "control1", "control1-seed2"]
    assert row["seeds"] == 2 and len(metrics["comparisons"]) == 2
    assert row["gain"] == pytest.approx(
        np.dot([scores[n] for n in row["models"]], [1, 1, -1, -1]) / 2
    )
    first, second = (
        RunDirectory(copied_run).get_best_model(name).digest for name in row["models"][:2]
    )
    assert first != second
    on_val = omni_tf.evaluate(run=copied_run, split="val")["models"]
    assert {
        m.name: m.val_score for m in RunDirectory(copied_run).list_finished_models()
    } == pytest.approx({name: entry["miou"] for name, entry in on_val.items()})
    repeated = omni_tf.run(run=copied_run, views=2, overwrite=True, **FAST_OPTIONS | {"steps": 1})
    assert list(repeated["models"]) == ["teacher", "student1", "control1"]


@pytest.mark.usefixtures("fake_trainer")
def test_the_report_starts_with_the_foreground(data, tmp_path):
    (data / "classes.txt").write_text("background\nplant\nstone")
    omni_tf.train(run=tmp_path / "run", data=data, **FAST_OPTIONS | {"steps": 3})
    scores = omni_tf.evaluate(run=tmp_path / "run")["models"]["teacher"]
    page = ReportPage(tmp_path / "run")
    assert f"IoU is {100 * scores['iou']['plant']:.1f} for plant" in page.texts[1]
    assert "predicting nothing would score 11.1" in page.texts[1]
    assert page.texts.index("plant") < page.texts.index("background")
    assert "Dice" in page.texts and not any("pooled" in text for text in page.texts)
    matrix = np.array(scores["confusion"])
    precision, recall = matrix[0, 0] / matrix[:, 0].sum(), matrix[0, 0] / matrix[0].sum()
    actual = [scores[key]["background"] for key in ("class_precision", "class_recall", "dice")]
    assert actual == pytest.approx([precision, recall, stats.hmean([precision, recall])])


def test_error_maps_distinguish_false_negatives_from_false_positives(tmp_path):
    sample = Sample.from_example(
        Example("a", save_image(tmp_path / "a.png", np.zeros((8, 8, 3), "u1"))), Resolution(None)
    )
    ground_truth, labels = (
        np.uint8([row]).repeat(2, 1).repeat(8, 0) for row in ([1, 0, 1, 2], [0, 1, 2, 2])
    )
    classes = ClassTable([Label(name, n) for n, name in enumerate(["background", "a", "b"])], "")
    error_map = images.render_errors(Prediction(sample, labels, ground_truth), classes)
    colors = [error_map.getpixel((48 + 96 * n, 9)) for n in range(4)]
    assert colors == [*get_task(classes).build_error_legend().values(), (0, 0, 0)]
