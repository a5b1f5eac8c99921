"""Generate the demo datasets, and cache each as a data directory."""

from pathlib import Path

import numpy as np

from omni_tf.datasets.readers.demo.gymnast import draw_gymnast
from omni_tf.datasets.readers.demo.street import CLASSES, draw_street
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import ensure_cached_directory

VERSION = 2  # increment whenever the generated images change
SPLIT_SIZES = {"train": 300, "val": 32, "test": 64}
POSE_COUNT = 400
# All images have labels; this many are used unless --labeled is set.
DEFAULT_LABELED_COUNTS = {"demo": 6, "demo-pose": 16}


def ensure_demo_directory(name: str) -> Path:
    return ensure_cached_directory(name, VERSION, DEMOS[name])


def _write_streets(directory: Path) -> None:
    splits = [split for split, count in SPLIT_SIZES.items() for _ in range(count)]
    for split in SPLIT_SIZES:
        (directory / split / "images").mkdir(parents=True)
        (directory / split / "masks").mkdir()
    lines = ("{} {} {} {}\n".format(name, *color) for name, color in CLASSES.items())
    (directory / "classes.txt").write_text("".join(lines))
    for seed, split in enumerate(track_progress(splits, len(splits), "drawing the demo")):
        image, mask = draw_street(seed)
        image.save(directory / split / "images" / f"{seed:03}.png", compress_level=1)
        mask.save(directory / split / "masks" / f"{seed:03}.png")


def write_poses(directory: Path, count: int = POSE_COUNT) -> None:
    """Write `count` generated poses in the LSP layout."""
    from scipy.io import savemat

    (directory / "images").mkdir(parents=True)
    table = np.zeros((3, 14, count))
    for seed in range(count):
        image, points = draw_gymnast(seed)
        image.save(directory / "images" / f"im{seed + 1:04}.png", compress_level=1)
        table[:2, :, seed] = points.T
    savemat(directory / "joints.mat", {"joints": table})


DEMOS = {"demo": _write_streets, "demo-pose": write_poses}
