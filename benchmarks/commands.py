"""Utilities of the benchmarks: generated data, and end-to-end timing of a subprocess."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from omni_tf.datasets.readers.demo.street import draw_street
from omni_tf.runtime.parallel import map_in_threads

SCENE_COUNT = 24


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # peak resident memory
    lines: list[tuple[float, str]]  # of stdout, each with its timestamp in seconds since the start

    def find_timestamp(self, substring: str) -> float:
        return next(timestamp for timestamp, line in self.lines if substring in line)


def time_process(*args: object, python: str = sys.executable, **variables: object) -> Timing:
    start = time.perf_counter()
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [python, *map(str, args)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, args))} failed")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Timing(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes, lines)


def run_cli(*args: object, **variables: object) -> Timing:
    return time_process("-m", "omni_tf", *args, **variables)


def write_labeled(root: Path, size: tuple[int, int], classes: int, **counts: int) -> Path:
    """Write street scenes by split. Vertical stripes offset their labels to cover `classes`."""
    splits = [split for split, count in counts.items() for _ in range(count)]
    stripes = 8 * (np.arange(size[1]) * -(-classes // 8) // size[1])
    for seed, split in enumerate(splits):
        image, mask = draw_street(SCENE_COUNT + seed)
        labels = np.asarray(mask.resize(size[::-1], Image.Resampling.NEAREST))
        for directory in "images", "masks":
            (root / split / directory).mkdir(parents=True, exist_ok=True)
        image.resize(size[::-1]).save(root / split / f"images/{seed}.jpg")
        Image.fromarray(np.uint8((labels + stripes) % classes)).save(
            root / split / f"masks/{seed}.png"
        )
    (root / "classes.txt").write_text("\n".join(f"class{n}" for n in range(classes)))
    return root


def write_unlabeled(directory: Path, size: tuple[int, int], count: int) -> Path:
    """Write `count` distinct images, each a shifted and tinted version of a street scene."""
    scenes = [np.asarray(draw_street(seed)[0].resize(size[::-1])) for seed in range(SCENE_COUNT)]

    def write_image(index: int) -> None:
        rng = np.random.default_rng(index)
        shifted = np.roll(scenes[index % SCENE_COUNT], rng.integers(size[1]), 1)
        pixels = shifted * rng.uniform(0.6, 1, 3)
        (directory / str(index // 1000)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).save(directory / f"{index // 1000}/{index}.jpg")

    for _ in map_in_threads(write_image, range(count)):
        pass
    return directory
