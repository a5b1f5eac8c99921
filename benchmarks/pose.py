"""Runs the default `omni-tf run` on LSP from an empty cache, and prints the rows of docs/pose.md.

    python benchmarks/pose.py --data lsp

`--flags` are passed to the command, as in `--flags=--recipe=poster`.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import tyro
from commands import run_cli

from omni_tf.runtime.files import read_json

MODELS = "teacher", "student1", "control1"


def main(
    data: Path,
    labeled: Sequence[int] = (100, 400),
    flags: Sequence[str] = (),
    out: Path = Path("runs/pose"),
) -> None:
    for count in labeled:
        run = out / str(count)
        options = "--data", data, "--run", run, "--labeled", count, *flags
        with tempfile.TemporaryDirectory() as cache:
            minutes = run_cli("run", *options, OMNI_TF_CACHE=cache).seconds / 60
        scores = read_json(run / "metrics.json")["models"]
        cells = " | ".join(f"{100 * scores[name]['pck']:.1f}" for name in MODELS)
        print(f"| {count} | omni-tf | {cells} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
