"""Trains the default recipe's U-Net teacher, student and control on CamVid, for docs/results.md.

    python benchmarks/ablation.py --data camvid --steps 800 --seeds 0 1

Prints the test mIoU for each seed. All three models take the same number of steps. Finished models
are reused.
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

import tyro

import omni_tf

Role = Literal["teacher", "student", "control"]
MODEL_NAMES: dict[Role, str] = {"teacher": "teacher", "student": "student1", "control": "control1"}
SCALES: dict[str, dict[str, Any]] = {
    "cpu": {"width": 16, "size": "48x64", "batch_size": 8, "steps": 1200},
    "gpu": {"size": "256x352", "batch_size": 16, "steps": 6000},
}


def train_and_score(run: Path, roles: Sequence[Role], **options: Any) -> dict[Role, float]:
    """Return the test mIoU of each role. `options` are the teacher's."""
    omni_tf.train(run=run, **options)
    if {*roles} != {"teacher"}:
        omni_tf.distill(run=run, steps=options["steps"], control="control" in roles)
    scores = omni_tf.evaluate(run=run, split="test")["models"]
    return {role: 100 * scores[MODEL_NAMES[role]]["miou"] for role in roles}


def main(
    data: Path,
    labeled: str = "splits/1_8.txt",
    scale: Literal["cpu", "gpu"] = "cpu",
    rows: Sequence[Role] = tuple(MODEL_NAMES),
    steps: int | None = None,
    seeds: Sequence[int] = (0,),
    out: Path = Path("runs/ablation"),
) -> None:
    options = SCALES[scale] | {"data": data, "labeled": labeled}
    options["steps"] = steps or options["steps"]
    directory = out / f"{scale}-{Path(labeled).stem}-{options['steps']}"
    with redirect_stdout(sys.stderr):
        results = [
            train_and_score(directory / f"seed{seed}", rows, seed=seed, **options) for seed in seeds
        ]
    for role in rows:
        print(f"| {role} |", ", ".join(f"{scores[role]:.1f}" for scores in results), "|")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
