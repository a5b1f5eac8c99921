"""Suggesting images, and importing their corrected masks."""

import math
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import CLASSES, FAST_OPTIONS, make_scene, save_image, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from report_helpers import ReportPage

import omni_tf
from omni_tf.pipeline.active_learning import Ranker, compute_pixel_uncertainty
from omni_tf.pipeline.coverage import rank_histograms, select_covering_samples
from omni_tf.runtime.files import read_csv
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory

pytestmark = pytest.mark.usefixtures("fake_trainer")

UNPAINTED_ROWS = 8  # more than a conversion to polygons changes, so they count as a correction
# A labeling tool changes the order, the colors and the case of the classes.
TOOL_COLORS = {
    "background": (0, 0, 0),
    "Stone": (9, 9, 200),
    "ground": (250, 9, 9),
    "plant": (9, 99, 9),
}


def simulate_cvat_export(archive, out, corrected_count):
    """Export the archive as CVAT would, with `corrected_count` masks set to the ground truth."""
    with zipfile.ZipFile(archive) as file:
        file.extractall(out)
    class_names = [
        line.split(":")[0] for line in (out / "labelmap.txt").read_text().splitlines()[1:]
    ]
    assert class_names == ["background", *CLASSES]
    colors = np.uint8(
        [next(c for n, c in TOOL_COLORS.items() if n.lower() == name) for name in class_names]
    )
    lines = ("{}:{},{},{}::\n".format(name, *color) for name, color in TOOL_COLORS.items())
    (out / "labelmap.txt").write_text("# label:color_rgb:parts:actions\n" + "".join(lines))
    for index, stem in enumerate((out / "ImageSets/Segmentation/default.txt").read_text().split()):
        labels = np.array(Image.open(out / f"SegmentationClass/{stem}.png"))
        if index < corrected_count:
            labels = 1 + make_scene(int(stem.split("_")[1]))[1]
            labels[:UNPAINTED_ROWS] = 0
        save_image(out / f"SegmentationClass/{stem}.png", colors[labels])
    return out


def test_two_full_cycles(tmp_path, capsys):
    sources = [write_dataset(tmp_path / "data", top=10, unlabeled=12)]
    runs = [tmp_path / f"run{n}" for n in range(3)]
    options = FAST_OPTIONS | {"views": 1, "student_steps": 2}
    omni_tf.run(run=runs[0], data=sources, labeled=3, **options)
    first, suggested = RunDirectory(runs[0]).read_data_record(), []
    for cycle in 1, 2:
        archive = omni_tf.suggest(run=runs[cycle - 1], count=4)
        suggested += [
            row["exported_as"].split("_")[1] for row in read_csv(archive.with_suffix(".csv"))
        ][:3]
        export = simulate_cvat_export(archive, tmp_path / f"export{cycle}", corrected_count=3)
        sources.append(shutil.make_archive(export, "zip", export) if cycle == 2 else export)
        capsys.readouterr()
        metrics = omni_tf.run(
            run=runs[cycle], data=sources, from_run=runs[cycle - 1], labeled=3, **options
        )
        assert f"{cycle} masks came back unchanged" in capsys.readouterr().out

        record = RunDirectory(runs[cycle]).read_data_record()
        assert record["val"] == first["val"] and record["classes"] == CLASSES
        assert (
            len(record["train"]) == 3 + 3 * cycle and first["train"].keys() < record["train"].keys()
        )
        previous, current = metrics["earlier"], metrics["models"][metrics["best_on_val"]]
        assert previous["labeled"] == 3 * cycle
        assert previous["gain"] == pytest.approx(current["miou"] - previous["scores"]["miou"])
        assert "Against the previous run" in ReportPage(runs[cycle]).texts
    assert len(set(suggested)) == 6

    # Read by name, with the unpainted rows as void.
    report = omni_tf.check(run=runs[2])
    masks = [make_scene(n)[1] for n in range(10)]
    masks += [make_scene(int(n))[1][UNPAINTED_ROWS:] for n in suggested]
    assert list(report["pixels"].values()) == np.bincount(np.concatenate(masks, None)).tolist()
    assert report["void"] == 6 * UNPAINTED_ROWS * 48

    with pytest.raises(UserError, match="Drop --labeled"):
        omni_tf.train(run=runs[2], labeled=5)
    with pytest.raises(UserError, match="must start with the data"):
        omni_tf.train(run=tmp_path / "alone", data=sources[1], from_run=runs[0])
    shutil.rmtree(runs[1])
    assert "no run in" in omni_tf.evaluate(run=runs[2], models=["teacher"])["earlier"]["why_not"]


def test_suggested_masks_never_become_held_out_ground_truth(tmp_path):
    data = write_dataset(tmp_path / "data", top=5, unlabeled=12)
    omni_tf.train(run=tmp_path / "run", data=data, **FAST_OPTIONS)
    export = simulate_cvat_export(
        omni_tf.suggest(run=tmp_path / "run", count=12), tmp_path / "back", 9
    )
    omni_tf.train(run=tmp_path / "new", data=[data, export], **FAST_OPTIONS)  # without --from
    assert (
        RunDirectory(tmp_path / "new").read_data_record()["val"]
        == RunDirectory(tmp_path / "run").read_data_record()["val"]
    )

    lists = export / "ImageSets/Segmentation"
    (lists / "default.txt").rename(lists / "Test.txt")
    assert omni_tf.check(run=tmp_path / "check", data=[data, export])["used"]["test"] == 9
    assert omni_tf.evaluate(run=tmp_path / "run", data=[data, export], split="test")["images"] == 9

    (export / "labelmap.txt").write_text(
        (export / "labelmap.txt").read_text().replace("Stone", "rock")
    )
    report = omni_tf.check(run=tmp_path / "check", data=[data, export])
    assert list(report["pixels"]) == ["ground", "plant", "stone", "rock"]
    assert any("lacks stone" in note for note in report["notes"])


def test_images_that_a_parent_run_held_out_remain_held_out(data, tmp_path):
    omni_tf.train(run=tmp_path / "run", data=data, **FAST_OPTIONS | {"steps": 1})
    for path in [*data.glob("val/*/6.png"), *data.glob("test/*/8.png")]:
        path.rename(data / "train" / path.parent.name / path.name)
    options = {"run": tmp_path / "new", "data": data, "from_run": tmp_path / "run"}
    omni_tf.train(**options, **FAST_OPTIONS | {"steps": 1})
    record = RunDirectory(tmp_path / "new").read_data_record()
    assert [len(record[role]) for role in ("train", "val", "test")] == [6, 2, 3]
    assert omni_tf.evaluate(run=tmp_path / "new")["images"] == 3
    for path in data.glob("train/*/6.png"):
        path.unlink()
    with pytest.raises(UserError, match=r"held out val/images/6\.png for val"):
        omni_tf.train(**options)


def rank_images(images, labeled, count, uncertainties=None):
    ranker = Ranker(labeled, np.zeros(images[0].shape[1]))
    uncertainties = np.zeros(len(images)) if uncertainties is None else uncertainties
    pairs = zip(images, uncertainties, strict=True)
    return ranker.rank_candidates(
        [ranker.build_candidate(features, np.full(len(features), d)) for features, d in pairs],
        count,
    )


def make_patch_features(*patch_counts):
    """Return an image of 100 patches for each dict from a kind of patch to its count."""
    rng = np.random.default_rng(0)
    prototypes = np.random.default_rng(1).normal(size=(20, 300))
    patches = (
        np.repeat([*entry, 0], [*entry.values(), 100 - sum(entry.values())])
        for entry in patch_counts
    )
    return [prototypes[entry] + rng.normal(0, 0.2, (100, 300)) for entry in patches]


def test_a_defect_that_all_models_miss_outranks_a_single_outlier():
    labeled, *images = make_patch_features({}, *[{}] * 20, {2: 8}, *[{1: 5}] * 6)
    first, second = rank_images(images, [labeled], 2)
    assert first > 20 and second == 20


def test_the_frames_of_one_video_do_not_fill_the_list():
    labeled, *images = make_patch_features({}, *[{1: 100}] * 30, {2: 100}, {3: 100}, {})
    first, *others = rank_images(images, [labeled], 3)
    assert first < 30 and sorted(others) == [30, 31]


def test_disagreement_decides_between_images_that_are_equally_novel():
    confident = np.dstack([np.zeros((2, 2)), np.full((2, 2), 204)]).astype("u1")
    other = confident + np.uint8([[[1, 0], [0, 0]], [[0, 0], [0, 0]]])
    np.testing.assert_allclose(
        compute_pixel_uncertainty([confident, other]), [[1, 0.2], [0.2, 0.2]], atol=1e-6
    )
    labeled, *images = make_patch_features({}, {1: 50}, {2: 50})
    assert [
        rank_images(images, [labeled], 1, uncertainties) for uncertainties in ([0, 0.3], [0.3, 0])
    ] == [[1], [0]]


def test_the_first_images_include_rare_objects():
    kinds = [[0] * 60 + [1] * 40] * 40 + [[0] * 60 + [1] * 30 + [rare] * 10 for rare in (2, 3)]
    images = np.eye(4)[kinds]
    selected = select_covering_samples(images.__getitem__, range(len(images)), 4)
    assert {40, 41} <= {suggestion.sample for suggestion in selected}
    assert selected[0].distance == 1 and selected[-1].distance < 0.5


@given(arrays(int, (6, 4), elements=st.integers(0, 50)), st.integers(1, 8))
def test_each_selected_histogram_maximizes_the_coverage(histograms, count):
    def compute_coverage(rows):
        return sum(
            math.sqrt(sum(column)) * math.log(1 + sum(column[row] for row in rows) / 4)
            for column in histograms.T
        )

    selected = rank_histograms(histograms, count)
    assert len(set(selected)) == min(count, 6)
    for index in range(len(selected)):
        alternatives = ({*selected[:index], row} for row in range(6))
        best = max(map(compute_coverage, alternatives))
        assert compute_coverage(selected[: index + 1]) == pytest.approx(best)


@pytest.mark.usefixtures("tiny_encoder")
def test_without_labels_it_selects_images_of_each_cluster(tmp_path):
    for cluster, color in enumerate([(200, 30, 30), (30, 200, 30), (30, 30, 200)]):
        for n in range(4 + 4 * cluster):
            pixels = np.random.default_rng(n).normal(color, 5, (32, 48, 3)).astype("u1")
            save_image(tmp_path / f"photos/{cluster}/{n}.png", pixels)
    archive = omni_tf.suggest(data=tmp_path / "photos", run=tmp_path / "run", count=3)
    with zipfile.ZipFile(archive) as file:
        assert sorted(name.split("/")[1] for name in file.namelist()) == ["0", "1", "2"]
    assert len(read_csv(archive.with_suffix(".csv"))) == 3


def test_from_takes_the_parent_options_unless_others_replace_them(finished_run, tmp_path):
    def train_from_parent(name, **options):
        data = RunDirectory(finished_run).read_data_record()["sources"]
        omni_tf.run(run=tmp_path / name, data=data, from_run=finished_run, control=False, **options)
        return RunDirectory(tmp_path / name).get_best_model("teacher").spec.settings

    previous = RunDirectory(finished_run).get_best_model("teacher").spec.settings
    assert train_from_parent("a", epochs=2) == replace(previous, steps=3)
    assert train_from_parent("b", width=2, steps=1).learning_rate != previous.learning_rate
