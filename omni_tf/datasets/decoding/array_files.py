"""The .npy files in which a run stores the arrays of a Python caller."""

from pathlib import Path

import numpy as np

from omni_tf.config import Size

ARRAYS_DIRECTORY = ".arrays"


def is_array_file(path: Path) -> bool:
    """Return whether `path` is a .npy file under ARRAYS_DIRECTORY.

    Any other .npy file is reported as unreadable, since its axes and values are unknown.
    """
    return path.suffix == ".npy" and ARRAYS_DIRECTORY in path.parts


def read_array_size(path: Path) -> Size:
    """Return the height and width, without reading the values."""
    height, width = np.load(path, mmap_mode="r", allow_pickle=False).shape[:2]
    return height, width


def read_array_file(path: Path) -> np.ndarray:
    """Return the values in the shape (H, W, bands)."""
    values = np.load(path, allow_pickle=False)
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif":
        raise ValueError(
            f"it holds {values.dtype} in the shape {values.shape}, not numbers in the shape "
            "(H, W) or (H, W, bands)"
        )
    return np.atleast_3d(values)
