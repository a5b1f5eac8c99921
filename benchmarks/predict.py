"""Times single-image prediction in Keras, ONNX Runtime and PyTorch, for docs/performance.md.

    python benchmarks/predict.py

The image has the working resolution, so that no implementation resizes it.
"""

import json
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro
from commands import run_cli, time_process, write_labeled
from PIL import Image

import omni_tf
from omni_tf.runtime.backend import get_device

NETWORKS = {"dinov2": {"frozen": True}, "pyramid": {"recipe": "fast"}}
CASES = [
    ("dinov2", (400, 656), 5),
    ("dinov2", (288, 288), 14),
    ("pyramid", (288, 464), 5),
    ("pyramid", (560, 560), 14),
]


def measure_latency_ms(predict: Callable[[np.ndarray], object], image: np.ndarray) -> float:
    return 1e3 * statistics.median(timeit.repeat(lambda: predict(image), repeat=13, number=1)[2:])


def benchmark_omni_tf(
    name: str, size: tuple[int, int], classes: int, directory: Path
) -> dict[str, float]:
    """Train for one step, and return the milliseconds of each public prediction path."""
    data, run = write_labeled(directory / "data", size, classes, train=2, val=1), directory / "run"
    omni_tf.train(run=run, data=data, size="{}x{}".format(*size), steps=1, **NETWORKS[name])
    image_path = next(data.glob("val/images/*"))
    image, times = np.asarray(Image.open(image_path)), {}
    for precision in dict.fromkeys(["float32", get_device().precision]):
        times[f"Keras, {precision}"] = measure_latency_ms(
            omni_tf.load(run, precision=precision), image
        )
    for precision in "float32", "int8":
        file = omni_tf.export(
            run=run, out=directory / f"{precision}.onnx", int8=precision == "int8"
        )
        times[f"ONNX, {precision}"] = measure_latency_ms(omni_tf.load(file), image)
        cold_starts = (
            run_cli("predict", image_path, "--model", file, "--out", directory / "out")
            for _ in range(3)
        )
        seconds = statistics.median(timing.seconds for timing in cold_starts)
        times[f"`predict` as a fresh process, ONNX, {precision}"] = 1e3 * seconds
    return times


def main(torch_python: str = ".venv-torch/bin/python") -> None:
    from omni_tf.exporting import export

    export.MAX_INT8_LOSS = 1  # disables the int8 check, since the model is untrained
    columns = {}
    for name, size, classes in CASES:
        with tempfile.TemporaryDirectory() as directory:
            times = benchmark_omni_tf(name, size, classes, Path(directory))
        script = Path(__file__).with_name("peer_predict.py")
        peer = json.loads(
            time_process(script, name, *size, classes, python=torch_python).lines[-1][1]
        )
        ratio = min(peer.values()) / min(times.values())
        times |= {f"PyTorch, {mode}": value for mode, value in peer.items()}
        cells = {row: f"{value:,.0f}" for row, value in times.items()}
        cells["fastest PyTorch / fastest omni-tf"] = f"{ratio:.2f}"
        columns["{}, {}x{}, {} classes".format(name, *size, classes)] = cells
    print("| Milliseconds |", " | ".join(columns), "|")
    for row in cells:
        print(f"| {row} |", " | ".join(column[row] for column in columns.values()), "|")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
