"""The types, bounds and validation of options, and the options that several commands have."""

import math
import os
import re
from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from tyro.conf import arg

from omni_tf.runtime.messages import UserError

Size = tuple[int, int]  # height, width
Range = tuple[float, float]
Selection = Literal["aleatoric", "epistemic", "random", "none"]
Mix = Literal["none", "cow", "cut"]
Precision = Literal["float32", "mixed_bfloat16", "mixed_float16"]


@dataclass(frozen=True)
class Bounds:
    """The inclusive range of a numeric option, as an annotation of its field."""

    low: float
    high: float

    def validate_value(self, field: str, value: Any) -> None:
        numbers = value if isinstance(value, Sequence) else [value]
        if not numbers or not all(math.isfinite(n) and self.low <= n <= self.high for n in numbers):
            bounds = f"{self.low:g} and {self.high:g}"
            raise UserError(f"{format_flag(field)} must be between {bounds}; got {value}.")
        if field.endswith(("zoom", "jitter", "band")) and value[0] > value[1]:
            raise UserError(f"{format_flag(field)} takes the lower bound first; got {value}.")


DirectoryFlag = Annotated[str | Path, arg(metavar="DIR")]
SizeFlag = Annotated[str | None, arg(metavar="HxW")]
RangeFlag = Annotated[Range | None, arg(metavar="LOW HIGH")]
DataFlag = Annotated[Sequence[str | Path] | None, arg(metavar="DIR|cityscapes|tfds:NAME|demo")]
PatternFlag = Annotated[Sequence[str | Path] | None, arg(metavar="PATTERN")]
BandsFlag = Annotated[Sequence[int] | None, arg(metavar="N [N [N]]"), Bounds(1, 10_000)]

MAX_SIDE = 16384
TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "True or False",
    str: "a string",
    Path: "a path",
}


def parse_size(text: str, flag: str = "--size") -> Size:
    match = re.fullmatch(r"(\d+)x(\d+)", text.strip().lower())
    if not match or not all(1 <= int(side) <= MAX_SIDE for side in match.groups()):
        raise UserError(
            f"{flag} takes HEIGHTxWIDTH, such as 256x512, with sides up to {MAX_SIDE}; "
            f"got {text!r}."
        )
    return int(match[1]), int(match[2])


def format_flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _convert_value(value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`, or raise TypeError."""
    origin, type_args = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return value
    if origin in (Union, UnionType):
        if Path in type_args and isinstance(value, str | os.PathLike):
            is_verbatim = isinstance(value, str) and not value.startswith("~")
            # `Path.expanduser` would raise for an unknown user name.
            return value if is_verbatim else Path(os.path.expanduser(value))  # noqa: PTH111
        # The value's exact type comes first, so that --labeled 1.0 is a fraction and not a count.
        for type_arg in sorted(type_args, key=lambda type_arg: type_arg is not type(value)):
            with suppress(TypeError):
                return _convert_value(value, type_arg)
    elif origin is Sequence:
        values = [value] if isinstance(value, str | os.PathLike) else value
        converted = [_convert_value(item, type_args[0]) for item in values]
        return tuple(converted) if isinstance(value, tuple) else converted
    elif origin is tuple and len(value) == len(type_args):
        return tuple(map(_convert_value, value, type_args))
    elif origin is Literal and isinstance(value, str) and value in type_args:
        return value
    elif annotation in (int, float) and isinstance(value, Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
        if annotation is float or number % 1 == 0:
            return number if annotation is float else int(number)
    elif annotation is bool and not isinstance(value, Sized) and value in (0, 1):
        return bool(value)
    elif annotation in (str, NoneType) and isinstance(value, annotation):
        return value
    raise TypeError


def _describe_type(annotation: Any) -> str:
    origin, type_args = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(type_args)
    if origin is Sequence:
        return f"a list, each item {_describe_type(type_args[0])}"
    if origin in (Union, UnionType):
        return " or ".join(_describe_type(member) for member in type_args if member is not NoneType)
    return "two numbers" if origin is tuple else TYPE_NAMES[annotation]


@dataclass(frozen=True, kw_only=True)
class BaseOptions:
    """Options that convert and validate their values on construction."""

    def __post_init__(self) -> None:
        # Python callers get the checks that the command line's parser makes.
        for field, annotation in get_type_hints(type(self)).items():
            value = getattr(self, field)
            try:
                object.__setattr__(self, field, _convert_value(value, annotation))
            except TypeError:
                raise UserError(
                    f"{format_flag(field)} takes {_describe_type(annotation)}; got {value!r}."
                ) from None
        for field, annotation in get_type_hints(type(self), include_extras=True).items():
            for marker in getattr(annotation, "__metadata__", ()):
                if isinstance(marker, Bounds) and getattr(self, field) is not None:
                    marker.validate_value(field, getattr(self, field))
        if len(bands := getattr(self, "bands", None) or ()) > 3:
            raise UserError(f"--bands takes up to three bands; got {bands}.")
        self.validate_fields()

    def validate_fields(self) -> None:
        """Raise `UserError` for options that contradict each other."""


@dataclass(frozen=True, kw_only=True)
class RunDirectoryOptions(BaseOptions):
    run: DirectoryFlag = "runs/default"
    """The run directory, which records the data and its split, and holds the models."""


@dataclass(frozen=True, kw_only=True)
class PairingOptions(BaseOptions):
    """For data whose layout or annotations are ambiguous."""

    images: PatternFlag = None
    """Patterns of images to pair with --masks by name, such as "*/raw/*.tif". Stored in the run."""
    masks: PatternFlag = None
    """Patterns of the masks of --images. Both are relative to the first --data, or else to the
    working directory."""
    unannotated: Literal["unlabeled", "background"] | None = None
    """How to treat an exported image without any annotation. Stored in the run."""
    lines: Literal["scribbles", "objects"] | None = None
    """Whether the lines and points of labelme and CVAT only mark pixels of their class, or trace
    whole objects. Stored in the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.images) != bool(self.masks):
            raise UserError("--images and --masks must be given together.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(PairingOptions, RunDirectoryOptions):
    """Which images and labels are used."""

    data: DataFlag = None
    """One or more directories of images with their labels. Unset: the run's data, or else
    Cityscapes if CITYSCAPES_DATASET is set, or else the demo."""
    labeled: Annotated[str | Path | int | float | None, arg(metavar="FILE|COUNT|FRACTION")] = None
    """Use only these training masks. The other training images count as unlabeled."""
    unlabeled: Annotated[Sequence[str | Path] | None, arg(metavar="DIR [DIR ...]")] = None
    """Additional directories of images without masks. Stored in the run."""
    bands: BandsFlag = None
    """The one to three image bands to use as input, numbered from 1: --bands 4 3 2."""
    from_run: Annotated[str | Path | None, arg(name="from", metavar="RUN")] = None
    """A previous run on the first --data, to compare with. Its held-out images stay held out."""


@dataclass(frozen=True, kw_only=True)
class ViewOptions(BaseOptions):
    """Test-time augmentation: the transformed views of an image whose predictions are averaged."""

    views: Annotated[int | None, Bounds(1, 64)] = None
    """The number of views to average; 1 uses only the original image."""
    scales: Annotated[Sequence[float] | None, arg(metavar="S [S ...]"), Bounds(0.25, 4)] = None
    """The views' sizes, as multiples of the working resolution."""
    view_jitter: Annotated[RangeFlag, Bounds(0, 10)] = None
    """The range of the four color factors in the views."""

    def validate_view_options(self, tta: bool) -> None:
        for field in ("views", "scales", "view_jitter"):
            if getattr(self, field) is not None and not tta:
                raise UserError(f"{format_flag(field)} has no effect without --tta.")
