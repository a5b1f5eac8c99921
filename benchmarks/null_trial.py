"""Measures the false-positive rate of the verdict, on models that differ only in their seed.

    python benchmarks/null_trial.py --data DIR/cracks --labeled splits/13.txt

It trains a pool of labels-only models. Each trial samples two groups from the pool, and compares
them like students and their controls. Trials share models, so they are not independent. Finished
models are reused.
"""

from pathlib import Path

import numpy as np
import tyro

import omni_tf


def main(
    data: Path,
    labeled: str | None = None,
    width: int | None = None,
    size: str | None = None,
    steps: int = 200,
    models: int = 12,
    trials: int = 20,
    run: Path = Path("runs/null-trial"),
) -> None:
    """Train heads on the frozen encoder, or U-Nets if `width` is set."""
    network = {"width": width} if width else {"frozen": True}
    options = {"run": run, "data": [data], "labeled": labeled, "size": size, "steps": steps}
    for seed in range(models):
        omni_tf.train(name=f"seed{seed}", seed=seed, **options, **network)

    from omni_tf.config.settings import Views
    from omni_tf.datasets.decoding.images import Resolution
    from omni_tf.datasets.groups import find_independent_units
    from omni_tf.evaluation.samples import load_evaluation_samples
    from omni_tf.evaluation.scoring import score_predictions
    from omni_tf.evaluation.verdict import compare_counts
    from omni_tf.inference.predictor import build_predictor
    from omni_tf.storage import RunDirectory
    from omni_tf.storage.data_sources import open_stored_dataset, read_stored_variant

    directory = RunDirectory(run)
    pool = directory.list_finished_models()
    dataset = open_stored_dataset(directory, read_stored_variant(directory))
    split, samples = load_evaluation_samples(
        dataset, directory, None, Resolution.from_settings(pool[0].spec.settings)
    )
    counts, scores = [], []
    for model in pool:
        predictions = build_predictor([model], dataset.classes).iter_predictions(samples, Views())
        result, model_counts = score_predictions(model.name, predictions, samples, dataset)
        counts.append(model_counts)
        scores.append(100 * result["miou"])
    print(f"mIoU on {len(samples)} {split} images: {min(scores):.1f} to {max(scores):.1f}")

    rng, units = np.random.default_rng(0), find_independent_units(samples)
    print(f"| Seeds | Called better or worse, of {trials} | Interval without 0 | Its mean width |")
    for seeds in 1, 2, 3:
        draws = (rng.permutation(counts)[: 2 * seeds] for _ in range(trials))
        rows = [
            compare_counts(list(model_counts[:seeds]), list(model_counts[seeds:]), units)
            for model_counts in draws
        ]
        significant_count = sum(row["verdict"] in ("better", "worse") for row in rows)
        low, high = 100 * np.array([row["interval"] for row in rows]).T
        nonzero_count, mean_width = np.sum(low * high > 0), np.mean(high - low)
        print(f"| {seeds} | {significant_count} | {nonzero_count} | {mean_width:.1f} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
