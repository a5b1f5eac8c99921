"""`load`: a finished model as a function of images. It needs only a run directory or an export."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from omni_tf.config import LoadOptions, PredictorOptions
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.config.settings import Levels, Views
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.decoding.bands import MAX_PIXELS, PNG_DEPTH_OFFSET, Raster, is_alpha_band
from omni_tf.datasets.decoding.cache import InMemoryImage
from omni_tf.datasets.decoding.images import (
    DECODING_ERRORS,
    FullSizeImage,
    decode_file,
    decode_pillow_image,
    decode_raster,
    describe_decoding_error,
    open_image,
    read_image_size,
    resize_to_resolution,
)
from omni_tf.datasets.samples import Prediction, Sample
from omni_tf.inference.exported_predictor import ExportedPredictor, open_export
from omni_tf.runtime.files import compute_file_digest, read_file_header
from omni_tf.runtime.messages import UserError
from omni_tf.storage import RunDirectory
from omni_tf.tasks.catalog import get_task, parse_stored_classes

if TYPE_CHECKING:
    from omni_tf.inference.predictor import Predictor


class LoadedModel:
    """Call it on RGB of shape (H, W, 3) in 0..255, or on a list or a batch of such images.

    It returns class indices of shape (H, W), with 255 for transparent and nodata pixels; for poses,
    x, y and confidence by joint. Both are in the order of `names`.
    """

    predictor: "Predictor | ExportedPredictor"

    def __init__(self, options: PredictorOptions, batch_size: int | None = None) -> None:
        self.views = Views()
        if options.export:
            self.predictor = open_export(options.export)
            self.classes = self.predictor.classes
        else:
            from omni_tf.inference.predictor import build_predictor

            run = RunDirectory(options.run)
            self.model = run.get_best_model(str(options.model or ""))
            self.classes = parse_stored_classes(run.read_data_record())
            self.predictor = build_predictor(
                [self.model], self.classes, batch_size, options.precision, caches_features=False
            )
            if options.tta:
                self.views = resolve_views(options, self.model.spec.settings, tta=True)
        self.names, self.task = self.classes.names, get_task(self.classes)
        self.task.validate_prediction_options(options)
        if options.min_area is not None:
            self.predictor.min_area = options.min_area

    def __call__(self, images: Any) -> Any:
        if isinstance(images, list | tuple):
            return [p.labels for p in self.predict_samples(map(self.to_sample, images))]
        is_batch = getattr(images, "ndim", 0) == 4
        return np.array(self(list(images))) if is_batch else self([images])[0]

    def overlay(self, image: np.ndarray | Image.Image) -> Image.Image:
        """Return the image with its prediction drawn over it, which a notebook shows."""
        (prediction,) = self.predict_samples([sample := self.to_sample(image)])
        resized = Image.fromarray(sample.read_pixels()).resize(sample.size[::-1])
        return self.task.draw_labels(resized, prediction.labels, sample.size, opacity=0.5)

    def predict_samples(
        self, samples: Iterable[Sample], confidence: bool = False
    ) -> Iterator[Prediction]:
        return self.predictor.iter_predictions(samples, self.views, confidence)

    def to_sample(self, image: np.ndarray | Image.Image) -> Sample:
        levels = self.predictor.resolution.levels
        try:
            if not isinstance(image, Image.Image):
                decoded = _decode_array(np.asanyarray(image), levels)
            elif path := _find_source_file(image):
                decoded = decode_file(path, levels, validate_range=True)
            else:
                decoded = decode_pillow_image(image, levels, validate_range=True)
        except DECODING_ERRORS as error:
            reason = describe_decoding_error(error)
            raise UserError(f"This image cannot be used: {reason}.") from None
        # The digest seeds random views, so an opened file gets the same views as in `predict`.
        source_path = _get_filename(image) if self.views != Views() else None
        digest = compute_file_digest(source_path) if source_path else ""
        return self._build_sample(Example("array", Path()), decoded, digest)

    def read_sample(self, example: Example, digest: str) -> Sample:
        """Read an image file whose content has this `digest`."""
        path, levels = example.image, self.predictor.resolution.levels
        if isinstance(self.predictor, ExportedPredictor):
            self.predictor.validate_size(read_image_size(path), path)
        return self._build_sample(example, decode_file(path, levels, validate_range=True), digest)

    def _build_sample(self, example: Example, decoded: FullSizeImage, digest: str) -> Sample:
        resolution = self.predictor.resolution
        working_image = resize_to_resolution(decoded.image, resolution, decoded.size)
        cache_entry = InMemoryImage(example.image, resolution, working_image, digest)
        return Sample(example, cache_entry, nodata_mask=decoded.nodata_mask)


def _get_filename(image: np.ndarray | Image.Image) -> Path | None:
    """Return the file that Pillow opened `image` from, if there is one and it still exists."""
    path = Path(os.fsdecode(getattr(image, "filename", "")))
    return path if path.is_file() else None


def _find_source_file(image: Image.Image) -> Path | None:
    """Return the file of an unmodified image, if Pillow may have dropped its bits or nodata."""
    may_exceed_8_bits = image.format in ("TIFF", "JPEG2000")
    may_exceed_8_bits |= image.format == "PNG" and not getattr(image, "is_animated", False)
    if not (may_exceed_8_bits and (path := _get_filename(image))):
        return None
    if image.format == "PNG":
        bit_depth = read_file_header(path, PNG_DEPTH_OFFSET + 1)[PNG_DEPTH_OFFSET:]
        if bit_depth != bytes([16]):
            return None
    with open_image(path) as stored:
        return path if stored.tobytes() == image.tobytes() else None


def _decode_array(pixels: np.ndarray, levels: Levels | None) -> FullSizeImage:
    bands = (1, 3, 4, levels.count) if levels and levels.count else (3, 4)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in bands)
    if not is_image or not 0 < pixels.shape[0] * pixels.shape[1] <= MAX_PIXELS:
        raise UserError(
            f"An image has the shape (H, W, {bands[-1] if len(bands) > 2 else 3}), with up to "
            f"{MAX_PIXELS:,} pixels; got {pixels.shape}."
        )
    if pixels.dtype.kind not in "buif":
        raise UserError(f"An image holds numbers from 0 to 255; got {pixels.dtype}.")
    if type(pixels) is np.ndarray and pixels.dtype == np.uint8 and not (levels and levels.count):
        return decode_pillow_image(Image.fromarray(pixels), levels, validate_range=False)
    values = np.atleast_3d(np.ma.filled(pixels, 0))
    missing = np.atleast_3d(np.ma.getmaskarray(pixels)) | np.isnan(values)
    if not levels or not (levels.ranges or values.dtype.kind in "ui" or np.any(values > 255)):
        values = _convert_to_uint8(np.nan_to_num(values))
    has_bands = bool(levels and levels.bands)
    has_alpha = values.shape[2] == 4 and (not has_bands or is_alpha_band(values[..., 3]))
    raster = Raster(values, has_alpha=has_alpha, invalid=missing.all(axis=2))
    return decode_raster(raster, levels, validate_range=True)


def _convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255 or 0 < high <= 1:
        raise UserError(f"An image holds 0 to 255; got {low} to {high}. Scale it, to uint8.")
    return np.rint(pixels).astype(np.uint8)


def load(options: LoadOptions) -> LoadedModel:
    return LoadedModel(options, batch_size=1)
