"""Plots test mIoU against labeling time for each kind of annotation, beside a random forest.

    python benchmarks/annotation_budget.py --data DIR --plans clicks=60 masks=3,boxes=50

DIR has train, val and test, each with images and masks. A plan gives the number of images for each
kind of annotation, which annotator.py simulates. The forest is scikit-image's trainable
segmentation, and needs `pip install scikit-image scikit-learn`. Finished plans are reused.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from annotator import write_annotated_data
from commands import run_cli
from matplotlib.figure import Figure

from omni_tf.config.resolution.sizes import compute_default_size
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.decoding.masks import count_pairs, resize_nearest
from omni_tf.datasets.readers.catalog import open_datasets
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.split import sample_image_sizes, split_dataset
from omni_tf.runtime.files import read_json, write_json
from omni_tf.tasks.segmentation.scores import compute_overlaps

DEFAULT_PLANS = (
    *("masks=3", "masks=13", "clicks=20", "clicks=60", "scribbles=13", "scribbles=40"),
    *("boxes=15", "boxes=50", "masks=3,tags=200", "masks=3,boxes=50", "masks=3,clicks=60"),
)
FOREST_PIXELS_PER_CLASS = 500  # of each image


def score_forest(sources: Sequence[Path]) -> float:
    """Return the test mIoU of a forest that learns the pixels whose class is known."""
    from skimage.feature import multiscale_basic_features
    from sklearn.ensemble import RandomForestClassifier

    def compute_features(sample: Sample) -> np.ndarray:
        features = multiscale_basic_features(sample.read_pixels(), sigma_max=16, channel_axis=-1)
        return features.reshape(-1, features.shape[-1])

    dataset, rng = open_datasets(sources), np.random.default_rng(0)
    size = compute_default_size(sample_image_sizes(dataset.train))
    split, features, labels = split_dataset(dataset, Resolution(size)), [], []
    for sample in split.labeled:
        mask, pixels = sample.ground_truth().ravel(), compute_features(sample)
        for label in np.setdiff1d(mask, VOID):
            indices = rng.permutation(np.flatnonzero(mask == label))[:FOREST_PIXELS_PER_CLASS]
            features.append(pixels[indices])
            labels.append(mask[indices])
    forest = RandomForestClassifier(50, max_depth=10, n_jobs=-1, random_state=0)
    forest.fit(np.concatenate(features), np.concatenate(labels))
    pairs = np.zeros((256, 256), np.int64)
    for sample in split.test:
        predicted = forest.predict(compute_features(sample)).reshape(sample.working_size)
        ground_truth = sample.ground_truth.read_full_size()
        pairs += count_pairs(ground_truth, resize_nearest(predicted, sample.size))
    intersection, union = compute_overlaps(pairs[: len(dataset.classes)])
    return float(np.mean(intersection[union > 0] / union[union > 0]))


def measure_plan(
    data: Path, plan: str, directory: Path, flags: Sequence[str], has_forest: bool
) -> dict[str, Any]:
    image_counts = {kind: int(n) for kind, n in (item.split("=") for item in plan.split(","))}
    sources, seconds = write_annotated_data(data, image_counts, directory)
    run_cli("run", "--run", directory / "run", "--data", *sources, "--seeds", 1, *flags)
    metrics = read_json(directory / "run/metrics.json")
    scores = {name: entry["miou"] for name, entry in metrics["models"].items()}
    scores["best on val"] = scores[metrics["best_on_val"]]
    scores |= {"forest": score_forest(sources)} if has_forest else {}
    return {"kinds": " and ".join(image_counts), "minutes": seconds / 60, "scores": scores}


def draw_results(results: Sequence[dict[str, Any]], path: Path) -> None:
    by_kinds = defaultdict(list)
    for result in sorted(results, key=lambda result: result["minutes"]):
        by_kinds[result["kinds"]].append(result)
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (kinds, rows) in enumerate(by_kinds.items()):
        minutes = [row["minutes"] for row in rows]
        for key, style, label in ("best on val", "o-", kinds), ("forest", "x:", None):
            scores = [100 * row["scores"].get(key, np.nan) for row in rows]
            axes.plot(minutes, scores, style, color=f"C{index}", label=label)
    axes.set(xlabel="minutes of labeling", ylabel="mIoU on test", xscale="log")
    axes.set_title("omni-tf (dots) and a random forest (crosses)")
    axes.legend()
    figure.savefig(path)


def main(
    data: Path,
    plans: Sequence[str] = DEFAULT_PLANS,
    forest: bool = True,
    flags: Sequence[str] = (),
    out: Path = Path("runs/annotation-budget"),
) -> None:
    """`flags` are passed to `omni-tf run`, as in --flags=--no-control; use a separate `out`."""
    results = []
    for plan in plans:
        if not (path := out / data.name / f"{plan}.json").exists():
            write_json(path, measure_plan(data, plan, path.with_suffix(""), flags, forest))
        results.append(result := read_json(path))
        scores = ", ".join(f"{name} {100 * score:.1f}" for name, score in result["scores"].items())
        print(f"{plan}: {result['minutes']:.0f} minutes of labeling; {scores}")
    draw_results(results, out / f"{data.name}.png")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
