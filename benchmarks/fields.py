"""Runs the default `omni-tf run` and a PyTorch peer on four data sets, for docs/results.md.

    python benchmarks/fields.py --data DIR --peer recipe_lab.py

DIR holds camvid, cracks, leaves and nuclei, each with its lists of labeled images in splits/. Each
run starts from an empty cache, and the runs are sequential. Finished rows are reused.
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tyro
from commands import run_cli, time_process

from omni_tf.report.summary import format_difference
from omni_tf.runtime.files import read_json, write_json


class DatasetSpec(NamedTuple):
    directory: str
    labeled: str


DATASETS = {
    "camvid-46": DatasetSpec("camvid", "1_8.txt"),
    "camvid-12": DatasetSpec("camvid", "1_30.txt"),
    "cracks": DatasetSpec("cracks", "13.txt"),
    "leaves": DatasetSpec("leaves", "13.txt"),
    "nuclei": DatasetSpec("nuclei", "13.txt"),
}
PEER_RECIPE = "steps=1200,copies=64,mode=online"


def get_cache_directory(run: Path) -> Path:
    return run.with_name(f"{run.name}-cache")


def benchmark_omni_tf(
    data: Path, dataset: DatasetSpec, run: Path, flags: Sequence[str]
) -> dict[str, Any]:
    for directory in run, get_cache_directory(run):
        shutil.rmtree(directory, ignore_errors=True)
    data_args = "--data", data / dataset.directory, "--labeled", f"splits/{dataset.labeled}"
    timing = run_cli(
        "run", "--run", run, *data_args, *flags, OMNI_TF_CACHE=get_cache_directory(run)
    )
    (run / "output.txt").write_text(
        "".join(f"{timestamp:4.0f} {line}" for timestamp, line in timing.lines)
    )
    metrics = read_json(run / "metrics.json")
    scores = {name: f"{100 * entry['miou']:.1f}" for name, entry in metrics["models"].items()}
    schedules = list(read_json(run / "schedules.json")["schedules"].values())
    return {
        "best on val": f"{scores[metrics['best_on_val']]} ({metrics['best_on_val']})",
        **scores,
        "gain": format_difference(row := metrics["comparisons"][-1], "mIoU"),
        "verdict": row["verdict"],
        "teacher's steps": schedules[0]["steps"],
        "first model, s": round(timing.find_timestamp("best val")),
        "first report, s": round(timing.find_timestamp("the report")),
        "estimated, s": round(sum(entry["seconds"] for entry in schedules)),
        "measured, s": round(timing.seconds),
        "CPU s": round(timing.cpu_seconds),
        "peak MB": round(timing.megabytes),
    }


def benchmark_peer(data: Path, row: str, script: Path, python: str) -> dict[str, Any]:
    """Return the peer's score and time, with its features computed anew."""
    with tempfile.TemporaryDirectory() as temp_dir:
        output = Path(temp_dir, "scores.jsonl")
        peer_args = script, data, output, row.replace("-", ""), PEER_RECIPE
        timing = time_process(*peer_args, python=python, TMPDIR=temp_dir)
        score = json.loads(output.read_text())["test"]
    return {"peer's student": f"{score:.1f}", "peer, s": round(timing.seconds)}


def main(
    data: Path,
    peer: Path | None = None,
    torch_python: str = ".venv-torch/bin/python",
    rows: Sequence[str] = tuple(DATASETS),
    flags: Sequence[str] = (),
    out: Path = Path("runs/fields"),
) -> None:
    """`flags` are passed to `omni-tf run`, as in --flags=--minutes=3; use a separate `out`."""
    results = []
    for name in rows:
        if not (file := out / f"{name}.json").exists():
            write_json(file, benchmark_omni_tf(data, DATASETS[name], out / name, flags))
        peer_file = out / f"{name}-peer.json"
        if peer and not peer_file.exists():
            write_json(peer_file, benchmark_peer(data, name, peer, torch_python))
        results.append(read_json(file) | (read_json(peer_file) if peer else {}))
    print("| |", " | ".join(rows), "|")
    for key in dict.fromkeys(key for result in results for key in result):
        print(f"| {key} |", " | ".join(str(result.get(key, "")) for result in results), "|")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
