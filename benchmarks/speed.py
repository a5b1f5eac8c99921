"""Times the commands against tuned PyTorch and stock Keras, for docs/performance.md.

    python benchmarks/speed.py --torch-python .venv-torch/bin/python [--scale gpu]

omni-tf's times include reading, augmenting and storing. The peers get tensors from memory.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tyro
from commands import Timing, run_cli, time_process, write_labeled, write_unlabeled

BENCHMARK_DIRECTORY = Path(__file__).parent
Times = dict[str, list[float]]  # milliseconds, by repeat
Stage = Literal["peers", "commands", "networks", "thesis"]
Scale = Literal["tiny", "cpu", "gpu"]

# `omni-tf train` with a listener that prints a line at the end of each step.
STEP_LOGGING_SCRIPT = """
import tyro
from omni_tf import api, cli, config, events
def log_step(event):
    if isinstance(event, events.StepCompleted):
        print("stepped", flush=True)
cli.enable_onednn()
api.execute_command(tyro.cli(config.TrainOptions, config=cli.TYRO_CONFIG), log_step)
"""


class Case(NamedTuple):
    height: int
    width: int
    filters: int
    classes: int
    batch: int
    steps: int  # in one repeat; four repeats must end before the first validation, at step 50

    @property
    def flags(self) -> list[str]:
        size = f"--size={self.height}x{self.width}"
        return [size, f"--width={self.filters}", f"--batch-size={self.batch}"]


CASES = {
    "tiny": [Case(32, 48, 2, 3, 2, 2)],  # for smoke tests
    "cpu": [
        Case(128, 256, 16, 20, 4, 4),
        Case(80, 112, 12, 7, 6, 8),
        Case(112, 176, 56, 13, 3, 2),
        Case(160, 208, 32, 9, 5, 2),
    ],
    "gpu": [Case(256, 512, 64, 20, 16, 12), Case(384, 288, 48, 7, 12, 12)],
}
PHOTO_SIZE, PHOTO_COUNT = (768, 1024), 100


def measure_in_process(run: Path, case: Case, unlabeled: Path, only: str | None = None) -> Times:
    """Return the finished teacher's steady-state times, through the commands' code paths."""
    import omni_tf as api

    with redirect_stdout(sys.stderr):
        model = api.load(run=run)
    from omni_tf.config import DataOptions
    from omni_tf.config.recipes import RECIPES
    from omni_tf.config.settings import StudentSettings
    from omni_tf.datasets.unlabeled import load_unlabeled_pool
    from omni_tf.inference.predictor import build_predictor
    from omni_tf.runtime.backend import get_device
    from omni_tf.runtime.parallel import map_in_threads
    from omni_tf.storage import RunDirectory
    from omni_tf.storage.request_resolution import build_data_request
    from omni_tf.tasks.segmentation.store import MaskStore
    from omni_tf.training.batches import TrainingBatches
    from omni_tf.training.input_pipeline import build_input_pipeline

    precision = get_device().precision
    predictor = build_predictor([model.model], model.classes, precision=precision)
    fast_model = api.load(run=run, precision=precision)
    print(f"\n{case}, in {precision}")
    split = build_data_request(DataOptions(run=run), RunDirectory(run)).build_trainable_split(
        predictor.resolution
    )
    samples = load_unlabeled_pool(split, [str(unlabeled)]).samples
    store = MaskStore(run / "labels", model.classes, StudentSettings())
    image = np.array(samples[0].read_pixels())
    batches = TrainingBatches(split.labeled, [], predictor.settings, 0)

    def label_samples(recipe: str, count: int) -> int:
        labels = predictor.predict_pseudo_labels(samples[:count], RECIPES[recipe].views)
        return len(list(map_in_threads(store.write_label, labels)))

    workloads = {
        "label": lambda: label_samples("thesis", len(samples) // 2),
        "label, default views": lambda: label_samples("default", len(samples)),
        "one image": lambda: len([fast_model(image) for _ in range(2 * case.steps)]),
        "one image, float32": lambda: len([model(image) for _ in range(2 * case.steps)]),
        "input alone": lambda: sum(1 for _ in build_input_pipeline(batches, range(100))),
    }
    workloads = {only: workloads[only]} if only else workloads
    times: Times = {name: [] for name in workloads}
    for name, workload in workloads.items():
        workload()
        for _ in range(3):
            start = time.perf_counter()
            count = workload()
            times[name].append(1e3 * (time.perf_counter() - start) / count)
    return times


def read_step_times(run: Path, name: str) -> list[float]:
    from omni_tf.storage import ModelDirectory

    return [row["step_ms"] for row in ModelDirectory(name, run / name).read_history()]


def format_cell(times: Sequence[float] | None) -> str:
    return f"{statistics.median(times):,.1f} ± {np.ptp(times) / 2:.1f}" if times else ""


def train_teacher(temp_dir: Path, case: Case) -> tuple[Timing, Times, Callable[..., Times]]:
    """Train the thesis's teacher. Return its timing, step times and bound `measure_in_process`."""
    size, run = (case.height, case.width), temp_dir / f"run{case.height}"
    data = write_labeled(temp_dir / f"data{case.height}", size, case.classes, train=16, val=2)
    count = 128 if case in CASES["gpu"] else 2 * case.steps  # a GPU labels in batches
    unlabeled = write_unlabeled(temp_dir / f"unlabeled{case.height}", size, count)
    flags = *case.flags, "--recipe=thesis", f"--steps={4 * case.steps}"  # one repeat is a warm-up
    training = time_process("-c", STEP_LOGGING_SCRIPT, "--run", run, "--data", data, *flags)
    ends = [timestamp for timestamp, line in training.lines if line == "stepped\n"]
    steps = 1e3 * np.diff(ends[case.steps - 1 :: case.steps]) / case.steps
    return training, {"step": steps.tolist()}, partial(measure_in_process, run, case, unlabeled)


def benchmark_thesis(temp_dir: Path, case: Case) -> None:
    """Print the times of a step and of 16 views as JSON, in the peers' format."""
    _, times, measure_inference = train_teacher(temp_dir, case)
    print(json.dumps(times), flush=True)
    print(json.dumps(times | measure_inference("label")), flush=True)


def benchmark_peers(temp_dir: Path, case: Case, torch_python: str) -> None:
    training, omni_times, measure_inference = train_teacher(temp_dir, case)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        omni_times |= pool.submit(measure_inference).result()
    peers = {"plain Keras": time_process(BENCHMARK_DIRECTORY / "peer_keras.py", *case)}
    for mode in "eager", "bfloat16", "compiled":
        peers[f"PyTorch {mode}"] = time_process(
            BENCHMARK_DIRECTORY / "peer_torch.py", mode, *case, python=torch_python
        )
    results = {
        name: peer_times
        for name, timing in peers.items()
        if (peer_times := json.loads(timing.lines[-1][1]))
    }

    print(f"\n| ms | omni-tf | {' | '.join(results)} | fastest peer / omni-tf |")
    for workload, times in omni_times.items():
        baselines = [
            statistics.median(peer_times[workload])
            for peer_times in results.values()
            if workload in peer_times
        ]
        ratio = f"{min(baselines) / statistics.median(times):.2f}" if baselines else ""
        cells = [
            format_cell(times),
            *(format_cell(peer_times.get(workload)) for peer_times in results.values()),
        ]
        print(f"| {workload} | {' | '.join(cells)} | {ratio} |")
    peaks = (
        f"{timing.megabytes:,.0f}" for timing in (training, *(peers[name] for name in results))
    )
    print(f"| peak MB on the host | {' | '.join(peaks)} | |", flush=True)


def benchmark_commands(temp_dir: Path, case: Case) -> None:
    data = write_labeled(temp_dir / "photos", PHOTO_SIZE, case.classes, train=8, val=2, test=20)
    photos, run = write_unlabeled(temp_dir / "more", PHOTO_SIZE, PHOTO_COUNT), temp_dir / "run"
    train = "--run", run, "--data", data, *case.flags, "--steps", 2
    print(f"\n{case}, photos of {PHOTO_SIZE}\n\n| command | seconds | peak MB |")

    def print_row(title: str, seconds: float, megabytes: float) -> None:
        print(f"| {title} | {seconds:.1f} | {megabytes:,.0f} |", flush=True)

    for cache in "cold", "warm":
        timing = time_process("-c", STEP_LOGGING_SCRIPT, *train, "--overwrite")
        print_row(
            f"to the first step, {cache} cache", timing.find_timestamp("stepped"), timing.megabytes
        )
    for title, args in {
        f"check, {PHOTO_COUNT + 30} images": ("check", "--unlabeled", photos),
        "evaluate and report, 20 images": ("evaluate",),
        "the same with --tta": ("evaluate", "--tta"),
        "predict, 1 image": ("predict", photos / "0/0.jpg", "--out", temp_dir / "one"),
        f"predict, {PHOTO_COUNT} images": ("predict", photos, "--out", temp_dir / "all"),
    }.items():
        print_row(title, *run_cli(*args, "--run", run)[:2])


def benchmark_networks(temp_dir: Path, is_gpu: bool) -> None:
    import omni_tf as api

    size, batch, steps = ((256, 512), 16, 100) if is_gpu else ((64, 96), 4, 6)
    data = write_labeled(temp_dir / "networks", size, 11, train=16, val=2)
    print(f"\n{size}, batch {batch}\n\n| network | teacher step, ms | student step, ms |")
    for index, options in enumerate(
        [
            {"width": 64},
            {"model": "unet", "backbone": "resnet18"},
            {"backbone": "resnet50"},
            {"backbone": "small"},
        ]
    ):
        run = temp_dir / f"network{index}"
        with redirect_stdout(sys.stderr):
            api.train(run=run, data=data, labeled=8, batch_size=batch, steps=steps, **options)
            api.distill(run=run, views=1)
        times = (f"{min(read_step_times(run, name)):,.0f}" for name in ("teacher", "student1"))
        print(f"| {options} | {' | '.join(times)} |", flush=True)


def main(
    torch_python: str = sys.executable,
    scale: Scale = "cpu",
    parts: Sequence[Stage] = ("peers", "commands", "networks"),
) -> None:
    with tempfile.TemporaryDirectory() as temp_name:
        temp_dir, is_gpu = Path(temp_name), scale == "gpu"
        if "thesis" in parts:
            benchmark_thesis(temp_dir, CASES[scale][0])
        if "peers" in parts:
            os.environ["OMNI_TF_CACHE"] = str(temp_dir / "cache1")
            for case in CASES[scale]:
                benchmark_peers(temp_dir, case, torch_python)
        os.environ["OMNI_TF_CACHE"] = str(temp_dir / "cache2")
        if "commands" in parts:
            benchmark_commands(temp_dir, CASES[scale][0])
        if "networks" in parts:
            benchmark_networks(temp_dir, is_gpu)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
