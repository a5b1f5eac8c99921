"""Read Leeds Sports Pose (Johnson and Everingham) and its extension: images/ and joints.mat."""

import re
from pathlib import Path

import numpy as np

from omni_tf.datasets.dataset import Dataset, Example, list_image_files, resolve_path_case
from omni_tf.datasets.skeleton import Skeleton
from omni_tf.runtime.messages import UserError

JOINTS = [
    "right_ankle",
    "right_knee",
    "right_hip",
    "left_hip",
    "left_knee",
    "left_ankle",
    "right_wrist",
    "right_elbow",
    "right_shoulder",
    "left_shoulder",
    "left_elbow",
    "left_wrist",
    "neck",
    "head_top",
]
CHAINS = ((0, 1, 2, 3, 4, 5), (6, 7, 8, 12, 9, 10, 11), (2, 8), (3, 9), (12, 13))
BONES = [(chain[n], chain[n + 1]) for chain in CHAINS for n in range(len(chain) - 1)]
TRAIN_FRACTION, VAL_FRACTION = 0.75, 0.05  # LSP's 2,000 images: 1,500 train, 100 val, 400 test


def read_lsp(root: Path) -> Dataset | None:
    """Return the LSP dataset in `root`, or None if it has no joints.mat."""
    file = resolve_path_case(root, "joints.mat")
    if not file:
        return None
    table, is_extended = _read_table(file)
    layout = "LSP-extended" if is_extended else "LSP"
    dataset = Dataset(root, layout, Skeleton(JOINTS, BONES, file), selects_in_order=True)
    directory = resolve_path_case(root, "images") or root
    file_names = list_image_files(directory)
    names = [name for name in file_names if "/" not in name and not name.endswith(".mat")]
    # joints.mat is ordered by image number, so im2 must precede im10.
    names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    if len(names) != len(table):
        raise UserError(
            f"{file} has {len(table):,} entries, and {directory} has {len(names):,} images. "
            "They are paired in order, so none may be missing or extra."
        )
    val_start = round(TRAIN_FRACTION * len(names))
    test_start = round((TRAIN_FRACTION + VAL_FRACTION) * len(names))
    for index, (name, rows) in enumerate(zip(names, table, strict=True)):
        # LSP's flag marks hidden joints, which still have a position. The extension's marks
        # visible joints, and the other positions are invalid.
        is_annotated = rows[:, 2] == 1 if is_extended else np.ones(len(rows), bool)
        if not (np.isfinite(rows[is_annotated, :2]).all() and np.isin(rows[:, 2], (0, 1)).all()):
            dataset.problems.append(
                f"{file}, entry {index + 1} ({name}): a position is not a number, or a flag is "
                "neither 0 nor 1."
            )
            continue
        joints = tuple(map(tuple, np.where(is_annotated[:, None], rows[:, :2], np.nan).tolist()))
        path = directory / name
        example = Example(path.relative_to(root).as_posix(), path, file, joints)
        if is_extended or index < val_start:
            dataset.train.append(example)
        else:
            (dataset.val if index < test_start else dataset.test).append(example)
    return dataset


def _read_table(file: Path) -> tuple[np.ndarray, bool]:
    """Return x, y and the flag by image and joint, and whether the file is the extension's."""
    from scipy.io import loadmat, matlab

    read_errors = KeyError, ValueError, TypeError, OSError, NotImplementedError, matlab.MatReadError
    try:
        joints = np.asarray(loadmat(file)["joints"], np.float64)
    except read_errors as error:
        raise UserError(f"{file} has no readable array named `joints` ({error!r}).") from error
    if joints.ndim != 3 or sorted(joints.shape[:2]) != [3, len(JOINTS)]:
        raise UserError(
            f"{file}: `joints` has the shape {joints.shape}, where LSP has (3, 14, N) and "
            "LSP-extended (14, 3, N)."
        )
    is_extended = joints.shape[1] == 3
    return joints.transpose(2, 0, 1) if is_extended else joints.transpose(2, 1, 0), is_extended
