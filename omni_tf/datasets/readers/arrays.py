"""Store a Python caller's arrays in the run directory, and read them back as a `Dataset`.

They are stored so that any process can resume, evaluate and export the run.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from omni_tf.datasets.classes import VOID, ClassTable, Label, is_void_name
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.array_files import ARRAYS_DIRECTORY
from omni_tf.datasets.decoding.images import apply_exif_orientation
from omni_tf.runtime.files import compute_fingerprint, read_json, write_atomically, write_json
from omni_tf.runtime.messages import UserError

MANIFEST_NAME = "arrays.json"
KEYWORD_PREFIXES = {"train": "", "val": "val_", "test": "test_"}
ARRAY_KEYWORDS = ("val_images", "val_masks", "test_images", "test_masks", "classes")

Pair = tuple[np.ndarray, np.ndarray]  # an image and its mask


def is_array_input(value: object) -> bool:
    """Return whether `value` is an array, a Pillow image or a sequence of those, and not paths."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Image.Image) or hasattr(first, "__array__")


def relocate_path(path: str, run_directory: Path) -> str:
    """Return the current path of saved arrays, whose run directory may have been moved."""
    _, *relative_paths = re.split(rf"[/\\]{re.escape(ARRAYS_DIRECTORY)}[/\\]", path)
    if not relative_paths:
        return path
    current_path = run_directory / ARRAYS_DIRECTORY / relative_paths[-1].replace("\\", "/")
    return str(current_path.resolve()) if current_path.exists() else path


def read_array_directory(root: Path) -> Dataset | None:
    """Return the stored arrays in `root`, or None if it has no manifest."""
    if root.parent.name != ARRAYS_DIRECTORY or not (root / MANIFEST_NAME).is_file():
        return None
    manifest = read_json(root / MANIFEST_NAME)
    dataset = Dataset(root, "arrays", _build_class_table(manifest["classes"]))
    for split, count in manifest["splits"].items():
        for index in range(count):
            image, mask = (root / f"{stem}.npy" for stem in _format_stems(split, index))
            dataset.add_example(split, image, mask)
    return dataset


def replace_arrays_with_directories(
    options: dict[str, Any], run_directory: Path, names: Sequence[str] = ()
) -> dict[str, Any]:
    """Store the arrays in `options`, and return the options with their directories instead.

    `names` are the class names to use if `options` has no `classes`.
    """
    options = dict(options)
    if is_array_input(options.get("unlabeled")):
        images = _validate_arrays(options["unlabeled"], "unlabeled")
        options["unlabeled"] = [_store_unlabeled_images(run_directory, images)] if images else []
    if not (is_array_input(options.get("images")) or is_array_input(options.get("masks"))):
        if keyword := next((name for name in ARRAY_KEYWORDS if name in options), None):
            raise UserError(f"{keyword} requires arrays in images and masks.")
        return options
    if options.get("data"):
        raise UserError("Pass either data, or arrays in images and masks.")
    splits = {
        split: _validate_pairs(
            options.pop(f"{prefix}images", None), options.pop(f"{prefix}masks", None), prefix
        )
        for split, prefix in KEYWORD_PREFIXES.items()
    }
    if not any(splits.values()):
        raise UserError("images and masks are empty. Pass at least one labeled image.")
    provided_names = options.pop("classes", None)
    names = list(names if provided_names is None else provided_names)
    names = [" ".join(str(name).split()) for name in names] or _build_default_names(splits)
    return options | {"data": [_store_labeled_images(run_directory, splits, names)]}


def _validate_pairs(images: Any, masks: Any, prefix: str) -> list[Pair]:
    images = _validate_arrays(images, f"{prefix}images")
    masks = _validate_arrays(masks, f"{prefix}masks")
    if len(images) != len(masks):
        raise UserError(f"There are {len(images)} {prefix}images and {len(masks)} {prefix}masks.")
    return [
        (image, _validate_mask(mask, image, f"{prefix}masks[{index}]"))
        for index, (image, mask) in enumerate(zip(images, masks, strict=True))
    ]


def _validate_arrays(images: Any, name: str) -> list[np.ndarray]:
    if images is None or (isinstance(images, list | tuple) and not images):
        return []
    if not is_array_input(images):
        raise UserError(f"{name} must be an array or a list of arrays, like the other arguments.")
    arrays = [np.asarray(_normalize_image(item, name)) for item in images]
    for index, array in enumerate(arrays):
        is_channels_last = array.ndim == 3 and array.shape[2] < min(array.shape[:2])
        has_image_shape = array.ndim == 2 or is_channels_last
        if not (has_image_shape and min(array.shape[:2]) > 4 and array.dtype.kind in "buif"):
            raise UserError(
                f"{name}[{index}] must be numeric with shape (H, W) or (H, W, channels); got "
                f"{array.dtype} with shape {array.shape}. Put a single image in a list."
            )
    return [item[..., 0] if item.shape[2:] == (1,) else item for item in arrays]


def _normalize_image(image: Any, name: str) -> Any:
    if not isinstance(image, Image.Image):
        return image
    keeps_values = name.endswith("masks") or image.mode[0] in "IF" or image.mode == "L"
    upright = apply_exif_orientation(image)
    return upright if keeps_values else upright.convert("RGB")


def _validate_mask(mask: np.ndarray, image: np.ndarray, name: str) -> np.ndarray:
    if mask.shape != image.shape[:2]:
        raise UserError(
            f"{name} must have one class index per pixel, with shape {image.shape[:2]}; "
            f"got {mask.shape}. For one-hot masks, take argmax(-1)."
        )
    if not np.isin(mask, np.arange(-1, VOID + 1)).all():
        raise UserError(
            f"{name} must contain whole numbers from 0 to {VOID - 1}, and {VOID} or -1 for void."
        )
    return mask.astype(np.int16)


def _find_max_index(mask: np.ndarray) -> int:
    return int(mask.max(initial=0, where=mask != VOID))


def _build_default_names(splits: Mapping[str, Sequence[Pair]]) -> list[str]:
    max_index = max(_find_max_index(mask) for pairs in splits.values() for _, mask in pairs)
    if max_index < 2:
        return ["background", "object"]
    return [f"class{index}" for index in range(max_index + 1)]


def _build_class_table(names: Sequence[str]) -> ClassTable:
    labels = [Label(name, index, void=is_void_name(name)) for index, name in enumerate(names)]
    return ClassTable(labels, "`classes`")


def _validate_class_indices(splits: Mapping[str, Sequence[Pair]], names: Sequence[str]) -> None:
    """Raise UserError if `names` is not a valid class list for the masks."""
    _build_class_table(names)
    masks = {
        f"{KEYWORD_PREFIXES[split]}masks[{index}]": mask
        for split, pairs in splits.items()
        for index, (_, mask) in enumerate(pairs)
    }
    max_indices = {keyword: _find_max_index(mask) for keyword, mask in masks.items()}
    for keyword, max_index in max_indices.items():
        if max_index >= len(names):
            raise UserError(
                f"{keyword} has the class index {max_index}, but the {len(names)} classes have "
                f"the indices 0 to {len(names) - 1}, and void is {VOID}."
            )
    if len(names) > 2 and _are_black_and_white(splits):
        raise UserError(
            f"The masks contain only 0 and {VOID}, but there are {len(names)} classes. "
            "Pass one class index per pixel, or two names in `classes`."
        )


def _are_black_and_white(splits: Mapping[str, Sequence[Pair]]) -> bool:
    """Return whether 255 marks the objects. As void, it would leave a single class."""
    masks = (mask for pairs in splits.values() for _, mask in pairs)
    return {value for mask in masks for value in np.unique(mask).tolist()} == {0, VOID}


def _format_stems(split: str, index: int) -> tuple[str, str]:
    """Return the relative paths of an image and its mask, without suffixes."""
    return f"{split}/images/{index:05}", f"{split}/masks/{index:05}"


def _store_labeled_images(
    run_directory: Path, splits: Mapping[str, Sequence[Pair]], names: Sequence[str]
) -> Path:
    arrays = {
        stem: array
        for split, pairs in splits.items()
        for index, (image, mask) in enumerate(pairs)
        for stem, array in zip(
            _format_stems(split, index), (image, mask.astype(np.uint8)), strict=True
        )
    }
    directory = _compute_directory_path(run_directory, arrays, names)
    if not directory.exists():
        _validate_class_indices(splits, names)
        if _are_black_and_white(splits):
            arrays |= {stem: array // VOID for stem, array in arrays.items() if "/masks/" in stem}
        counts = {split: len(pairs) for split, pairs in splits.items()}
        with write_atomically(directory) as temporary_path:
            _save_arrays(temporary_path, arrays)
            write_json(temporary_path / MANIFEST_NAME, {"classes": names, "splits": counts})
    return directory


def _store_unlabeled_images(run_directory: Path, images: Sequence[np.ndarray]) -> Path:
    arrays = {f"{index:05}": image for index, image in enumerate(images)}
    directory = _compute_directory_path(run_directory, arrays)
    if not directory.exists():
        with write_atomically(directory) as temporary_path:
            _save_arrays(temporary_path, arrays)
    return directory


def _compute_directory_path(
    run_directory: Path, arrays: Mapping[str, np.ndarray], names: Sequence[str] = ()
) -> Path:
    """Return a path derived from the content, so that a repeated call finds its trained models.

    Existing runs record this name, so the fingerprint's inputs must not change. In older runs the
    directory contains image files and classes.txt, which the layout reader opens.
    """
    class_list = "".join(f"{index} {name}\n" for index, name in enumerate(names))
    digests = [
        (array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest())
        for array in arrays.values()
    ]
    return run_directory / ARRAYS_DIRECTORY / compute_fingerprint(class_list, list(arrays), digests)


def _save_arrays(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    for stem, array in arrays.items():
        path = directory / f"{stem}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Duplicates are found by file digest, which must not depend on the memory layout.
        np.save(path, np.ascontiguousarray(array), allow_pickle=False)
