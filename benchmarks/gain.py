"""Measures the gain of student variants, and of suggested against randomly chosen labels.

    python benchmarks/fields.py --data DIR
    python benchmarks/gain.py --data DIR

It starts from the runs and caches of fields.py. Finished cells are reused.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tyro
from commands import run_cli
from fields import DATASETS, get_cache_directory

from omni_tf.runtime.files import read_json, write_json
from omni_tf.storage import RunDirectory

ADDED_LABEL_COUNT = 13
STUDENTS = {
    "quarter": ("--unlabeled-share", 0.25),
    "no-mixing": ("--mix", "none"),
    "stored": ("--pseudo-labels", "stored"),
    "views": ("--pseudo-labels", "both", "--views", 2),
    "rounds": ("--rounds", 2),
}
TEACHERS = ("all-labels", "suggested", "random-1", "random-2")


def train_row(row: str, data: Path, base_run: RunDirectory, run: Path) -> str:
    """Train the row's model in `run`, and return its name."""
    cache = get_cache_directory(base_run.path)
    student_spec = base_run.list_finished_models(["student1"])[0].spec
    steps = base_run.list_finished_models(["teacher"])[0].spec.settings.steps
    if row in STUDENTS:
        shutil.copytree(base_run.path, run, symlinks=True)
        pool = ("--pool", pool) if (pool := student_spec.distillation.pool) else ()
        run_cli("distill", "--run", run, "--name", row, *pool, *STUDENTS[row], OMNI_TF_CACHE=cache)
        return f"{row}-2" if row == "rounds" else row
    flags = ["--steps", steps + student_spec.settings.steps]
    if row != "all-labels":
        labeled = list(base_run.read_data_record()["train"])
        added = [suggestion["name"] for suggestion in base_run.read_suggestions()]
        if row != "suggested":
            names = {f"train/images/{path.name}" for path in (data / "train/images").iterdir()}
            rng = np.random.default_rng(int(row[-1]))
            added = rng.permutation(sorted(names - {*labeled})).tolist()
        run.with_suffix(".txt").write_text("\n".join(labeled + added[:ADDED_LABEL_COUNT]))
        flags = ["--labeled", run.with_suffix(".txt").resolve()]
    run_cli("train", "--run", run, "--data", data, "--frozen", *flags, OMNI_TF_CACHE=cache)
    return "teacher"


def main(
    data: Path,
    rows: Sequence[str] = (*TEACHERS, *STUDENTS),
    fields: Sequence[str] = tuple(DATASETS),
    out: Path = Path("runs/fields"),
) -> None:
    """Print a table in which each cell has the mIoU on val, and then on test."""
    print("| |", " | ".join(fields), "|")
    for row in rows:
        cells = []
        for dataset in fields:
            run, base_run = out / f"{dataset}-{row}", RunDirectory(out / dataset)
            if not (file := run.with_suffix(".json")).exists():
                shutil.rmtree(run, ignore_errors=True)
                name = train_row(row, data / DATASETS[dataset].directory, base_run, run)
                cache = get_cache_directory(base_run.path)
                run_cli("evaluate", "--run", run, "--models", name, OMNI_TF_CACHE=cache)
                test = read_json(run / "metrics.json")["models"][name]["miou"]
                write_json(file, [RunDirectory(run).get_best_model(name).val_score, test])
            cells.append(", ".join(f"{100 * score:.1f}" for score in read_json(file)))
        print(f"| {row} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
