"""Times data preparation on generated files, for docs/performance.md.

    python benchmarks/prepare_data.py

Each measurement is a fresh process that prepares the data as `distill` does, without Keras.
"""

import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from omni_tf.datasets.decoding.images import Resolution
from omni_tf.datasets.readers.catalog import open_dataset
from omni_tf.datasets.readers.demo.street import CLASSES, draw_street
from omni_tf.datasets.split import split_dataset
from omni_tf.datasets.unlabeled import load_unlabeled_pool
from omni_tf.runtime.parallel import CPU_COUNT

LARGE_IMAGE_COUNT, REPEATS = 120, 3


def write_data(root: Path, unlabeled: int, size: tuple[int, int], suffix: str) -> None:
    for directory in "images", "masks", "unlabeled":
        (root / directory).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    rng = np.random.default_rng(0)
    for seed in range(8):
        image, mask = draw_street(seed)
        # Sensor noise, without which a PNG is far smaller and faster to decode than a photo.
        noise = rng.integers(4, size=(size[1], size[0], 1), dtype=np.uint8)
        image = Image.fromarray(np.minimum(np.asarray(image.resize(size)), 251) + noise)
        image.save(root / f"{seed}.{suffix}")
        if seed < 2:
            image.save(root / f"images/{seed}.{suffix}")
            mask.resize(size, Image.Resampling.NEAREST).save(root / f"masks/{seed}.png")
    for index in range(unlabeled):
        content = (root / f"{2 + index % 6}.{suffix}").read_bytes()
        (root / f"unlabeled/{index}.{suffix}").write_bytes(content + str(index).encode())


def prepare_dataset(root: Path, size: tuple[int, int]) -> None:
    load_unlabeled_pool(split_dataset(open_dataset(root), Resolution(size)))


def decode_with_pillow(root: Path) -> None:
    def decode_file(path: Path) -> None:
        with Image.open(path) as image:
            image.load()

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(decode_file, root.glob("*/*")))


def _measure_call(workload: Callable[..., None], *args: object) -> tuple[float, float]:
    start = time.perf_counter()
    workload(*args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure_in_subprocess(workload: Callable[..., None], *args: object) -> tuple[float, float]:
    """Return the duration in seconds and the peak memory in MB."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_measure_call, workload, *args).result()


def benchmark_preparation(temp_dir: Path) -> None:
    os.environ["OMNI_TF_CACHE"] = str(temp_dir / "cache")
    write_data(large := temp_dir / "large", LARGE_IMAGE_COUNT, (2048, 1024), "png")
    pillow_times, omni_times = [], []
    for _ in range(REPEATS):
        pillow_times.append(measure_in_subprocess(decode_with_pillow, large)[0])
        omni_times.append(measure_in_subprocess(prepare_dataset, large, (256, 512))[0])
        shutil.rmtree(temp_dir / "cache")
    rates = [
        (LARGE_IMAGE_COUNT + 2) / statistics.median(times) for times in (omni_times, pillow_times)
    ]
    print("2048x1024 PNG: {:.1f} images/s; Pillow's bare decoding {:.1f}".format(*rates))

    for count in 2_000, 20_000:
        write_data(root := temp_dir / str(count), count, (192, 128), "jpg")
        for start in "first", "second":
            seconds, peak = measure_in_subprocess(prepare_dataset, root, (128, 192))
            print(f"{count:,} images, {start} start: {seconds:.1f} s, {peak:.0f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as temp_name:
        benchmark_preparation(Path(temp_name))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
