"""The options of the commands that do not train."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from omni_tf.config.base import (
    BandsFlag,
    Bounds,
    DataFlag,
    DataOptions,
    DirectoryFlag,
    PairingOptions,
    Precision,
    RunDirectoryOptions,
    SizeFlag,
    ViewOptions,
    format_flag,
    parse_size,
)
from omni_tf.runtime.messages import UserError, require_extra


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DataOptions):
    """Describe the data, list its problems, and draw its masks over its images."""

    json: Annotated[Sequence[str | Path] | None, arg(metavar="[FILE]")] = None
    """Write the findings as JSON to FILE, or else as the only content of standard output."""

    def validate_fields(self) -> None:
        if len(self.json or ()) > 1:
            raise UserError(f"--json takes one file or none; got {self.json}.")


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    precision: Precision = "float32"
    """Half precision is faster on devices that support it, and changes a few pixels."""
    min_area: Annotated[int | None, arg(metavar="PIXELS"), Bounds(0, 10**9)] = None
    """Remove objects with fewer pixels than this; 0 keeps all. Unset: the best value on val."""


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(PredictionOptions, ViewOptions, PairingOptions, RunDirectoryOptions):
    """Score the run's models side by side, and write its report."""

    split: Literal["train", "val", "test"] | None = None
    """The images to score. Unset: test where it has masks, else val."""
    data: DataFlag = None
    """Score on other data with the same classes."""
    models: Sequence[str] = ()
    """Score only these models."""
    ensemble: Sequence[str] = ()
    """Also score the averaged predictions of these models."""
    tta: bool = False
    """Also score each model averaged over its recipe's views."""
    batch_size: Annotated[int | None, Bounds(1, 4096)] = None
    """The number of images or tiles per batch. Scores in float32 do not depend on it."""
    predictions: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """Score the masks saved in this directory instead of a model."""
    submission: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """Instead of scoring, write the best model's labelIds for the Cityscapes test server to DIR."""
    json: Annotated[str | Path | None, arg(metavar="FILE")] = None
    """Write the scores to FILE as well as to the run's metrics.json."""

    def validate_fields(self) -> None:
        self.validate_view_options(self.tta)
        unused_fields_by_mode = {
            "predictions": ("models", "ensemble", "tta", "batch_size", "submission", "min_area"),
            "submission": ("split", "json"),
        }
        for mode, unused_fields in unused_fields_by_mode.items():
            for field in unused_fields:
                if getattr(self, mode) and getattr(self, field):
                    raise UserError(f"{format_flag(field)} has no effect with {format_flag(mode)}.")
        if self.predictions and self.precision != "float32":
            raise UserError("--precision has no effect with --predictions.")
        if self.submission and self.ensemble and self.models:
            raise UserError("--submission takes --models or --ensemble, not both.")
        if self.ensemble and len(set(self.ensemble)) < max(2, len(self.ensemble)):
            raise UserError("--ensemble takes two or more distinct models.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(RunDirectoryOptions):
    model: Annotated[str | None, arg(metavar="NAME")] = None
    """A model of the run. Unset: the best on val."""


@dataclass(frozen=True, kw_only=True)
class PredictorOptions(PredictionOptions, ViewOptions, RunDirectoryOptions):
    model: Annotated[str | Path | None, arg(metavar="NAME|FILE.onnx")] = None
    """A model of the run, or an ONNX export, which needs no run. Unset: the best on val."""
    tta: bool = False
    """Average over the recipe's views, which is slower and a little more accurate."""

    @property
    def export(self) -> Path | None:
        """Return --model as a path if it has a suffix, which the name of a run's model cannot."""
        return Path(self.model) if self.model and Path(self.model).suffix else None

    def validate_fields(self) -> None:
        self.validate_view_options(self.tta)
        if not self.export:
            return
        if self.export.suffix.lower() != ".onnx":
            raise UserError(f"--model takes a model's name or a .onnx file; got {self.model}.")
        require_extra("onnx", "--model FILE.onnx", "onnxruntime")
        provided = {
            "tta": self.tta,
            "precision": self.precision != "float32",
            "batch_size": getattr(self, "batch_size", None),
        }
        for field, is_provided in provided.items():
            if is_provided:
                raise UserError(f"{format_flag(field)} has no effect on an export.")


@dataclass(frozen=True)
class LoadOptions(PredictorOptions):
    """Load a model to call on RGB arrays. `source` is a run directory or an ONNX file."""

    source: str | Path | None = None

    def validate_fields(self) -> None:
        if self.source:
            is_run = Path(self.source).is_dir() or not Path(self.source).suffix
            object.__setattr__(self, "run" if is_run else "model", self.source)
        super().validate_fields()


@dataclass(frozen=True)
class PredictOptions(PredictorOptions):
    """Write a mask, or the joints, for each image."""

    images: Annotated[Positional[Sequence[str | Path]], arg(metavar="IMAGES")]
    """Image files, or directories of them."""
    out: DirectoryFlag
    """The output directory."""
    overlays: bool = False
    """Also draw each prediction over its image, as NAME_overlay.jpg."""
    confidence: bool = False
    """Also write each pixel's probability, scaled to 0-255, as NAME_confidence.png."""
    batch_size: Annotated[int | None, Bounds(1, 4096)] = None
    """The number of images or tiles per batch."""

    def validate_fields(self) -> None:
        super().validate_fields()
        if not self.images:
            raise UserError(
                "No images or directories were given. Usage: predict IMAGES... --out DIR."
            )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(ModelOptions):
    """Write a model for other runtimes, including its preprocessing, and verify it."""

    format: Literal["savedmodel", "onnx", "litert"] | None = None
    """Unset: onnx for a .onnx file, litert for .tflite, else savedmodel."""
    out: Annotated[str | Path, arg(metavar="PATH")]
    """The output file, or the SavedModel's directory. The class names are written to PATH.json."""
    size: SizeFlag = None
    """The size of the input images. Unset: the run's typical image size."""
    int8: bool = False
    """Quantize the model (ONNX and LiteRT). Fails if the val score drops by over 0.5 points."""
    overwrite: bool = False
    """Replace an existing export at --out."""

    @property
    def resolved_format(self) -> str:
        format_by_suffix = {".onnx": "onnx", ".tflite": "litert"}
        return self.format or format_by_suffix.get(Path(self.out).suffix.lower(), "savedmodel")

    def validate_fields(self) -> None:
        if self.int8 and self.resolved_format == "savedmodel":
            raise UserError("--int8 needs --format onnx or --format litert.")
        if self.size is not None:
            parse_size(self.size)
        required_modules = {"onnx": ("tf2onnx", "onnxruntime"), "litert": ("ai_edge_litert",)}
        extra = self.resolved_format
        require_extra(extra, f"--format {extra}", *required_modules.get(extra, ()))


@dataclass(frozen=True, kw_only=True)
class SuggestOptions(ModelOptions):
    """Choose the images to label next, and export them with the model's predictions for CVAT."""

    data: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """Choose the first images to label from this directory, without a run or labels."""
    weights: Annotated[str | Path | None, arg(metavar="DIR")] = None
    """With --data, the directory of DINOv2's model.safetensors. Unset: use Hugging Face."""
    bands: BandsFlag = None
    """With --data, the one to three image bands to use as input, numbered from 1."""
    count: Annotated[int, Bounds(1, 10_000)] = 20
    """The number of images to suggest."""
    out: Annotated[str | Path | None, arg(metavar="FILE.zip")] = None
    """The output file; the ranking is written next to it as CSV. Unset: to_label.zip in the run."""

    def validate_fields(self) -> None:
        if self.data and self.model:
            raise UserError("--model has no effect with --data, which uses no trained model.")
        for field in ("weights", "bands"):
            if getattr(self, field) and not self.data:
                raise UserError(f"{format_flag(field)} has no effect without --data.")
        if self.out and Path(self.out).suffix != ".zip":
            raise UserError(f"--out takes the name of a .zip file; got {self.out}.")
