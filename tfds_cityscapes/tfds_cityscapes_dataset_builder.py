"""Cityscapes for TFDS, from the official zips or an unpacked tree."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from omni_tf.datasets import cityscapes
from omni_tf.datasets.decoding import images
from omni_tf.datasets.readers import cityscapes_files
from omni_tf.datasets.readers.cityscapes_files import File, Frames
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.runtime.parallel import map_in_threads

Features = dict[str, Any]
READ_ERRORS = (*images.DECODING_ERRORS, zipfile.BadZipFile, zlib.error)


@dataclass(eq=False)
class Config(tfds.core.BuilderConfig):
    size: tuple[int, int] | None = None  # height, width
    nearest: bool = False
    coarse: bool = False


def _build_config(name: str, description: str, **options: Any) -> Config:
    return Config(name=name, description=description, **options)


class Builder(tfds.core.GeneratorBasedBuilder):
    """Cityscapes with `train_extra` as unlabeled images."""

    VERSION = tfds.core.Version("1.0.0")
    RELEASE_NOTES: ClassVar = {"1.0.0": "Initial release."}
    MANUAL_DOWNLOAD_INSTRUCTIONS = cityscapes_files.DOWNLOAD_INSTRUCTIONS
    BUILDER_CONFIGS: ClassVar = [
        _build_config("512x256", "Resized bilinearly.", size=(256, 512)),
        _build_config(
            "512x256_nearest",
            "Resized by nearest neighbor, as in the thesis.",
            size=(256, 512),
            nearest=True,
        ),
        _build_config(
            "512x256_coarse", "With coarse masks in train_extra.", size=(256, 512), coarse=True
        ),
        _build_config("full", "Original size."),
        _build_config(
            "full_coarse", "Original size, with coarse masks in train_extra.", coarse=True
        ),
    ]

    def _info(self) -> tfds.core.DatasetInfo:
        size = self.builder_config.size or (None, None)
        image_feature = partial(tfds.features.Image, encoding_format="png")
        full_size_feature = partial(image_feature, shape=(None, None, 1), use_colormap=True)
        features = {
            "image_id": tfds.features.Text(),
            "image": image_feature(shape=(*size, 3)),
            "label": image_feature(
                shape=(*size, 1), use_colormap=True, doc="trainIds 0 to 18; 255 is void."
            ),
            "label_ids": full_size_feature(doc="The official labelIds at full size, or zeros."),
            "instance_ids": full_size_feature(
                dtype=np.uint16, doc="instanceIds at full size, or zeros."
            ),
            "has_label_ids": np.bool_,
            "has_instance_ids": np.bool_,
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage="https://www.cityscapes-dataset.com",
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[str, Features]]]:
        try:
            manual_dir = Path(dl_manager.manual_dir)
        except AssertionError:  # raised by TFDS if the directory is missing or empty
            manual_dir = Path(dl_manager.download_dir) / "manual"
        splits = cityscapes_files.find_frames(cityscapes_files.find_download_directory(manual_dir))
        mask_prefixes = {"train": "gtFine", "val": "gtFine"}  # test masks are placeholders
        if self.builder_config.coarse:
            mask_prefixes["train_extra"] = "gtCoarse"
        if splits.get("train_extra", {}).pop(cityscapes.BLACK_IMAGE_NAME, None):
            logger.warning(f"Skipped {cityscapes.BLACK_IMAGE_NAME}: the image is black.")
        problems = [
            f"The frame {name} of {split} has no {kind} file. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
            for split, prefix in mask_prefixes.items()
            for name, files in splits.get(split, {}).items()
            for kind in ("leftImg8bit", f"{prefix}_labelIds")
            if kind not in files
        ]
        raise_errors(problems[:3])
        return {
            s: self._generate_examples(frames, mask_prefixes.get(s)) for s, frames in splits.items()
        }

    def _generate_examples(
        self, frames: Frames, mask_prefix: str | None
    ) -> Iterator[tuple[str, Features]]:
        def read_example(name: str) -> Features | None:
            try:
                return self._build_features(frames[name], mask_prefix) | {"image_id": name}
            except READ_ERRORS as error:
                message = f"{name} cannot be read: {images.describe_decoding_error(error)}."
                if mask_prefix == "gtFine":
                    raise UserError(f"{message} Download it again.") from error
                logger.warning(f"Skipped an unlabeled image. {message}")
                return None

        names = sorted(name for name, files in frames.items() if "leftImg8bit" in files)
        for features in filter(None, map_in_threads(read_example, names)):
            yield features["image_id"], features

    def _build_features(self, files: dict[str, File], mask_prefix: str | None) -> Features:
        config = self.builder_config
        encoded = files["leftImg8bit"].read_bytes()
        image = Image.open(io.BytesIO(encoded))
        original_size, size = image.size, config.size[::-1] if config.size else image.size
        if config.size:
            png_info = PngInfo()
            png_info.add_text(images.ORIGINAL_SIZE_KEY, f"{image.height}x{image.width}")
            resolution = images.Resolution(config.size, "nearest" if config.nearest else "bilinear")
            resized_image = resolution.resize_image(image.convert("RGB"), config.size)
            encoded = _encode_png(resized_image, pnginfo=png_info)
        else:
            image.verify()

        features: Features = {"image": encoded, "label": _encode_blank_png("L", size, 255)}
        for key, kind, mode in (
            ("label_ids", "labelIds", "L"),
            ("instance_ids", "instanceIds", "I;16"),
        ):
            file = files.get(f"{mask_prefix}_{kind}")
            features[key] = file.read_bytes() if file else _encode_blank_png(mode, original_size, 0)
            features[f"has_{key}"] = file is not None
        if features["has_label_ids"]:
            label_ids = Image.open(io.BytesIO(features["label_ids"]))
            resized = np.asarray(label_ids.resize(size, Image.Resampling.NEAREST))
            features["label"] = _encode_png(Image.fromarray(cityscapes.TO_TRAIN_ID[resized]))
        return features


def _encode_png(image: Image.Image, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1, **options)
    return buffer.getvalue()


@lru_cache
def _encode_blank_png(mode: str, size: tuple[int, int], value: int) -> bytes:
    return _encode_png(Image.new(mode, size, value))
