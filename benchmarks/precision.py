"""Measures the mIoU cost of reduced precision on CamVid's val, in training and in prediction.

    KERAS_BACKEND=jax python benchmarks/precision.py --data camvid [--scale gpu]
    python benchmarks/precision.py --data camvid --reduced mixed_bfloat16   # needs AVX512-BF16

Each seed trains once in each precision, on the same batches. Rounding makes two trainings diverge
by more than the effect size, so many seeds are needed. Students all start from one teacher, and so
vary less than teachers trained from scratch. Finished seeds are reused.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from scipy import stats

import omni_tf
from omni_tf.runtime.files import read_json, write_json

FULL_PRECISION = "float32"
SCALES: dict[str, dict[str, Any]] = {
    "cpu": {"width": 8, "size": "48x64", "batch_size": 4, "steps": 500},
    "gpu": {"size": "256x352", "batch_size": 16, "steps": 1500},
}
STUDENT = {"views": 1, "steps": 200, "learning_rate": 1e-3}


def compute_val_miou(file: Path, precision: str) -> float:
    """Return the val mIoU of the model in `file` when it predicts in `precision`."""
    from omni_tf.config.settings import Views
    from omni_tf.datasets.readers.catalog import open_datasets
    from omni_tf.evaluation.samples import load_evaluation_samples
    from omni_tf.evaluation.scoring import score_predictions
    from omni_tf.inference.predictor import build_predictor
    from omni_tf.storage import RunDirectory

    run = RunDirectory(file.parents[1])
    dataset = open_datasets(run.read_data_record()["sources"])
    models = run.list_finished_models([file.parent.name])
    predictor = build_predictor(models, dataset.classes, precision=precision)
    _, samples = load_evaluation_samples(dataset, run, "val", predictor.resolution)
    scores, _ = score_predictions(
        precision, predictor.iter_predictions(samples, Views()), samples, dataset
    )
    return 100 * scores["miou"]


def score_teachers(
    directory: Path, seed: int, reduced: Sequence[str], options: dict[str, Any]
) -> dict[str, float]:
    files = {
        policy: omni_tf.train(
            run=directory / str(seed) / policy, precision=policy, seed=seed, **options
        )
        for policy in (FULL_PRECISION, *reduced)
    }
    inference_scores = {
        f"predicting in {policy}": compute_val_miou(files[FULL_PRECISION], policy)
        for policy in reduced
    }
    return score_models(files) | inference_scores


def score_students(
    directory: Path, seed: int, reduced: Sequence[str], options: dict[str, Any]
) -> dict[str, float]:
    omni_tf.train(
        run=directory / "teacher",
        precision=FULL_PRECISION,
        **options | {"steps": 3 * options["steps"]},
    )
    files = {}
    for policy in FULL_PRECISION, *reduced:  # separate runs: the seed depends on the model name
        run = shutil.copytree(
            directory / "teacher", directory / str(seed) / policy, dirs_exist_ok=True
        )
        files[policy] = omni_tf.distill(run=run, precision=policy, seed=seed, **STUDENT)
    return score_models(files)


def score_models(files: dict[str, Path]) -> dict[str, float]:
    return {
        f"training in {policy}": compute_val_miou(file, FULL_PRECISION)
        for policy, file in files.items()
    }


def main(
    data: Path,
    models: Literal["teachers", "students"] = "students",
    reduced: Sequence[str] = ("mixed_bfloat16", "mixed_float16"),
    labeled: str = "splits/1_8.txt",
    scale: Literal["cpu", "gpu"] = "cpu",
    seeds: int = 20,
    out: Path = Path("runs/precision"),
) -> None:
    if scale == "cpu":  # XLA would otherwise compute in float32 without rounding
        os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"
    directory = out / f"{scale}-{models}"
    options = SCALES[scale] | {"data": data, "labeled": labeled}
    score_seed, rows = score_teachers if models == "teachers" else score_students, []
    for seed in range(seeds):
        if not (result := directory / f"{seed}.json").exists():
            with redirect_stdout(sys.stderr):
                write_json(result, score_seed(directory, seed, reduced, options))
        rows.append(read_json(result))
    baseline = np.array([row.pop(f"training in {FULL_PRECISION}") for row in rows])
    print(f"{seeds} seeds; float32 scores {baseline.mean():.2f} ± {baseline.std(ddof=1):.2f}\n")
    print("| | minus float32, mIoU | 95% interval |")
    for key in rows[0]:
        gains = np.array([row[key] for row in rows]) - baseline
        low, high = stats.ttest_1samp(gains, 0).confidence_interval()
        print(f"| {key} | {gains.mean():+.2f} | {low:+.2f} to {high:+.2f} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
