"""Benchmarks one GPU within nine minutes, with JAX, PyTorch and the files of gpu_kit.py.

    make gpu-check [OUT=directory] [FLAGS="--parts run"]

Output is streamed to stdout and gpu-check.log. A stage is killed at its timeout, and the next one
starts. `--scale tiny` is a smoke test for any device.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Literal

import tyro
from gpu_kit import WEIGHTS_NAME, unpack_weights
from speed import BENCHMARK_DIRECTORY, CASES, Times, format_cell

Stage = Literal["thesis", "peer", "rewrites", "run"]
# In seconds. The last requested stage gets all remaining time; `run` needs more than its timeout.
TIMEOUTS: dict[Stage, float] = {"thesis": 150, "peer": 130, "rewrites": 240, "run": 240}
WORKLOADS = {"step": "training step", "label": "16 views of one image"}
TINY_RUN_FLAGS = "--size=32x48", "--steps=2", "--pool=4", "--no-control"
DEVICE_SCRIPT = "import jax; print('jax', jax.__version__, 'on', jax.devices({!r})[0].device_kind)"


class StageRunner:
    """Runs the stages as subprocesses, and logs their output."""

    def __init__(self, file: Path) -> None:
        self.file, self.start = file, time.monotonic()
        self.unfinished: list[str] = []

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def log_line(self, line: str) -> None:
        print(line := f"{self.seconds:3.0f} s  {line}", flush=True)
        with self.file.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def run(self, name: str, command: Sequence[object], timeout: float) -> list[str]:
        """Return the command's output lines. After `timeout`, its process group is killed."""
        self.log_line(f"== {name}, for at most {timeout:.0f} s")
        start_seconds, lines = self.seconds, []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            list(map(str, command)), process_group=0, errors="backslashreplace", **pipes
        ) as process:

            def kill_process_group() -> None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            timer = threading.Timer(timeout, kill_process_group)
            timer.start()
            try:
                for line in process.stdout:
                    lines.append(line.rstrip())
                    self.log_line(lines[-1])
                process.wait()
            finally:
                timer.cancel()
                kill_process_group()
        seconds, status = self.seconds - start_seconds, "finished"
        if process.returncode:
            self.unfinished.append(name)
            status = "timed out" if seconds >= timeout else f"failed ({process.returncode})"
        self.log_line(f"== {name} {status} after {seconds:.0f} s")
        return lines


def parse_times(lines: Sequence[str]) -> Times:
    """Return the last times that a stage has printed."""
    return next((json.loads(line) for line in reversed(lines) if line.startswith('{"step"')), {})


def format_comparison(omni_times: Times, peer: Times) -> list[str]:
    rows = ["| ms | omni-tf | torch.compile | torch.compile / omni-tf |"]
    for workload, title in WORKLOADS.items():
        ratio = ""
        if workload in omni_times and workload in peer:
            ratio = f"{median(peer[workload]) / median(omni_times[workload]):.2f}"
        cells = (format_cell(times.get(workload)) for times in (omni_times, peer))
        rows.append(f"| {title} | {' | '.join(cells)} | {ratio} |")
    return rows


def main(
    kit: Path,
    out: Path,
    parts: Sequence[Stage] = tuple(TIMEOUTS),
    scale: Literal["tiny", "gpu"] = "gpu",
    seconds: float = 520,
    labeled: str = "splits/1_8.txt",
    torch_python: str = sys.executable,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    runner, python, is_tiny = StageRunner(out / "gpu-check.log"), sys.executable, scale == "tiny"
    with tempfile.TemporaryDirectory() as temp_name:
        temp_dir = Path(temp_name)
        # The stages share one cache, so that each convolution is autotuned once.
        os.environ.update(KERAS_BACKEND="jax", OMNI_TF_CACHE=temp_name, PYTHONUNBUFFERED="1")
        runner.run("device", [python, "-c", DEVICE_SCRIPT.format(None if is_tiny else "gpu")], 60)
        if runner.unfinished:
            sys.exit("JAX finds no GPU. --scale tiny runs without one.")
        if "run" in parts:
            unpack_weights(kit / WEIGHTS_NAME, temp_dir / "model.safetensors")
        run = [python, "-m", "omni_tf", "run", "--run", temp_dir / "run", "--weights", temp_dir]
        run += ["--data", kit / "camvid", "--labeled", labeled]
        run += TINY_RUN_FLAGS if is_tiny else ()
        # The kit's wheels may be for another Python version than the peer's.
        peer = ["env", "-u", "PYTHONPATH", torch_python, BENCHMARK_DIRECTORY / "peer_torch.py"]
        speed = [python, BENCHMARK_DIRECTORY / "speed.py", "--scale", scale]
        commands = {
            "thesis": [*speed, "--parts", "thesis"],
            "peer": [*peer, "compiled", *CASES[scale][0], "--workloads", *WORKLOADS],
            "rewrites": [python, BENCHMARK_DIRECTORY / "rewrites.py", "--scale", scale, "--once"],
            "run": run,
        }
        lines = {}
        for stage in parts:
            remaining = max(0, seconds - runner.seconds)
            timeout = remaining if stage == parts[-1] else min(remaining, TIMEOUTS[stage])
            lines[stage] = runner.run(stage, commands[stage], timeout)
            if stage == "run" and (temp_dir / "run/metrics.json").exists():
                shutil.copy(temp_dir / "run/metrics.json", out)
    if lines.keys() & {"thesis", "peer"}:
        for row in format_comparison(
            *(parse_times(lines.get(stage, [])) for stage in ("thesis", "peer"))
        ):
            runner.log_line(row)
    if runner.unfinished:
        sys.exit(f"Unfinished: {' '.join(runner.unfinished)}. --parts repeats them with more time.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
