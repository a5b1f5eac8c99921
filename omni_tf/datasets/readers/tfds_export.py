"""Export TFDS datasets to cached directories.

Batch sampling needs random access, and TFRecords are sequential.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from omni_tf.datasets import cityscapes
from omni_tf.datasets.classes import VOID
from omni_tf.datasets.decoding.cache import get_file_signature, require_space
from omni_tf.datasets.readers import cityscapes_files
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.runtime.files import compute_fingerprint, ensure_cached_directory, remove_path
from omni_tf.runtime.logs import log_status, logger
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.startup import start_keras

MANUAL_DOWNLOADS = Path("~/tensorflow_datasets/downloads/manual")  # TFDS's default
REDUCED_SIZE_FRACTION = 0.15  # bytes at 512x256 relative to 2048x1024, including masks
UNLABELED_SPLITS = ("unlabeled", "train_extra")


def ensure_cityscapes_directory(config: str) -> Path:
    """Return a cached export of the builder's `config`, in the Cityscapes layout."""
    downloads = cityscapes_files.find_download_directory(MANUAL_DOWNLOADS).resolve()
    source_files = cityscapes_files.list_source_files(downloads)
    signatures = [(path, get_file_signature(path)) for path in source_files]

    def write_dataset(directory: Path) -> None:
        size_fraction = 1 if config == "full" else REDUCED_SIZE_FRACTION
        hint = f"unpack the zips and use --data {downloads}, which makes no copy"
        require_space(2 * size_fraction * sum(size for _, (size, *_) in signatures), hint)
        tfds = _import_tfds()
        from tfds_cityscapes import Builder

        log_status("data", f"preparing Cityscapes ({config}) from {downloads}; this happens once")
        builder = Builder(config=config, data_dir=directory / "records")
        options = tfds.download.DownloadConfig(manual_dir=downloads, try_download_gcs=False)
        builder.download_and_prepare(download_config=options)
        for split in builder.info.splits:
            for example in _iter_encoded_examples(builder, split):
                frame = example["image_id"].decode()
                stem = f"{split}/{frame.split('_')[0]}/{frame}"
                image_path = directory / f"leftImg8bit/{stem}{cityscapes.IMAGE_SUFFIX}.png"
                _write_file(image_path, example["image"])
                for key, suffix in (
                    ("label_ids", cityscapes.MASK_SUFFIX),
                    ("instance_ids", cityscapes.INSTANCES_SUFFIX),
                ):
                    if example[f"has_{key}"]:
                        _write_file(directory / f"gtFine/{stem}{suffix}.png", example[key])
        remove_path(directory / "records")

    return ensure_cached_directory(
        f"cityscapes-{config}-{compute_fingerprint(downloads)}", signatures, write_dataset
    )


def ensure_tfds_directory(name: str) -> Path:
    """Return a cached export of a dataset with one image and one mask per example."""
    tfds = _import_tfds()
    try:
        builder = tfds.builder(name)
        if "cityscapes" in builder.name:
            raise UserError("Use --data cityscapes, which has the official classes and metrics.")
        image_key, mask_key = _find_feature_keys(builder.info.features, tfds)
        if not builder.is_prepared():
            options = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=options)
    except (ValueError, AssertionError, OSError, tfds.download.DownloadError) as error:
        reason = re.split(r"\nAvailable datasets", str(error))[0].strip()
        raise UserError(f"--data tfds:{name} cannot be loaded: {reason}") from error

    def write_dataset(directory: Path) -> None:
        require_space(builder.info.dataset_size, "free some space")
        log_status("data", f"reading `{image_key}` and `{mask_key}` of {builder.name}")
        values: set[int] = set()
        for split in builder.info.splits:
            role = "unlabeled" if split in UNLABELED_SPLITS else (infer_role(split) or "train")
            if role == "train" and split != "train":
                logger.warning(f"Skipped the split `{split}`, which is not train, val or test.")
                continue
            for index, example in enumerate(_iter_encoded_examples(builder, split)):
                image, stem = Image.open(io.BytesIO(example[image_key])), f"{split}-{index:06}"
                images = role if role == "unlabeled" else f"{role}/images"
                file_name = f"{stem}.{image.format}".lower()
                _write_file(directory / images / file_name, example[image_key])
                if role != "unlabeled":
                    _write_file(directory / role / "masks" / f"{stem}.png", example[mask_key])
                    mask = Image.open(io.BytesIO(example[mask_key]))
                    grey = mask if mask.mode in ("P", "L") else mask.convert("I")
                    values.update(value for _, value in grey.getcolors(1 << 16) or [])  # type: ignore[misc]
        names = getattr(builder.info.features[mask_key], "names", None)
        (directory / "classes.txt").write_text(_format_class_list(names, values), encoding="utf-8")

    records = sorted(Path(builder.data_dir).iterdir())
    version = [(path, get_file_signature(path)) for path in records]
    return ensure_cached_directory(
        f"tfds-{compute_fingerprint(builder.data_dir)}", version, write_dataset
    )


def _import_tfds() -> Any:
    start_keras()  # for a quiet import of TensorFlow
    try:
        import tensorflow  # noqa: F401
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UserError(
            f"TFDS data needs TensorFlow ({error}). Point --data at a directory."
        ) from None
    return tfds


def _find_feature_keys(features: Any, tfds: Any) -> tuple[str, str]:
    channel_counts = {
        key: feature.shape[-1]
        for key, feature in (features.items() if hasattr(features, "items") else ())
        if isinstance(feature, tfds.features.Image)
    }
    grey = [key for key, channels in channel_counts.items() if channels == 1]
    masks = [k for k in grey if re.search("seg|mask|label|annot", k) and "instance" not in k]
    images = [key for key in channel_counts if key.startswith("image") and key not in masks]
    if len(masks) != 1 or len(images) != 1:
        raise ValueError(
            "it needs one Image feature named image, and one with a single channel whose name "
            f"contains seg, mask, label or annot; its Image features are {list(channel_counts)}."
        )
    return images[0], masks[0]


def _iter_encoded_examples(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    """Yield examples with undecoded images, since TensorFlow would discard palette indices."""
    tfds = _import_tfds()
    decoders = {
        key: tfds.decode.SkipDecoding()
        for key, feature in builder.info.features.items()
        if isinstance(feature, tfds.features.Image)
    }
    options = tfds.ReadConfig(try_autocache=False)
    return iter(tfds.as_numpy(builder.as_dataset(split, decoders=decoders, read_config=options)))


def _format_class_list(names: list[str] | None, values: set[int]) -> str:
    """Return the text of classes.txt. Without `names`, classes are named after mask `values`."""
    if not names and values == {0, VOID}:
        names = ["background", "foreground"]
    name_by_value = (
        dict(enumerate(names)) if names else {v: f"class {v}" for v in sorted(values - {VOID})}
    )
    return "".join(f"{value} {name}\n" for value, name in name_by_value.items())


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
