"""The classes of a data set, and their values and colors in masks."""

import colorsys
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from omni_tf.config.settings import SEGMENTATION
from omni_tf.runtime.messages import UserError

VOID = 255
BACKGROUND = "background"
Color = tuple[int, ...]

# Patterns for `normalize_name` of a class name.
VOID_NAMES = re.compile(r"void|ignored?( ?(index|label|value|region|class))?|do(n'?| no)t ?care")
# These mean void in some data sets, and the background in others.
UNLABELED_NAMES = re.compile(r"(un|not |non )(labell?ed|annotated)|no ?(data|label)")
# These can also be a class of objects.
UNKNOWN_NAMES = re.compile(r"unknown|undefined|unclassified")


@dataclass(frozen=True)
class Label:
    """One line of a class list. Labels of the same name are one class."""

    name: str
    value: int  # in masks that hold numbers
    color: Color | None = None  # in masks that hold colors
    void: bool = False


class ClassTable:
    task = SEGMENTATION
    matches_by_name = True  # whether data with other classes, or another order, can join
    is_assumed = False
    is_exhaustive = False  # whether its background and its void are never another class
    is_text_list = False  # whether the user can rename its classes in a text file

    def __init__(
        self, labels: Sequence[Label], origin: object, has_implicit_values: bool = False
    ) -> None:
        """With `has_implicit_values`, the values are the line order of a text list."""
        self.labels, self.origin = labels, str(origin)
        self.has_implicit_values = has_implicit_values
        self.mapping: Mapping[str, Sequence[str]] = {}  # from a name to other sources' names
        self.names = list(dict.fromkeys(label.name for label in labels if not label.void))
        if not 2 <= len(self.names) <= VOID:
            raise UserError(
                f"{origin} must name 2 to {VOID} classes, one per line, including the background; "
                f"it names {len(self.names)}."
            )
        self.by_value = {VOID: VOID}
        self.by_color: dict[Color, int] = {}
        for label in labels:
            index = VOID if label.void else self.names.index(label.name)
            self.by_value[label.value] = index
            if label.color:
                self.by_color.setdefault(label.color, index)
        self._color_by_index = {index: color for color, index in reversed(self.by_color.items())}
        background_indices = (
            n for n, name in enumerate(self.names) if normalize_name(name) == BACKGROUND
        )
        self.background = next(background_indices, 0)
        self.has_distinct_colors = all(index in self._color_by_index for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_background(self) -> bool:
        """Return whether one class represents only the absence of the others."""
        return self.has_named_background or len(self) == 2

    @property
    def has_named_background(self) -> bool:
        return normalize_name(self.names[self.background]) == BACKGROUND

    @property
    def foreground_first(self) -> list[str]:
        last = self.names[self.background] if self.has_background else None
        return sorted(self.names, key=lambda name: name == last)

    def get_palette(self) -> list[Color]:
        """Return 256 display colors: the class list's if it has them all, and black for void."""
        colors = [
            self._color_by_index[index] if self.has_distinct_colors else _generate_color(index)
            for index in range(len(self))
        ]
        return colors + [(0, 0, 0)] * (256 - len(colors))

    @property
    def can_flip(self) -> bool:
        return True

    @cached_property
    def palette_bytes(self) -> bytes:
        return bytes(channel for color in self.get_palette() for channel in color)

    def to_json(self) -> dict[str, Any]:
        """Return the record that a run stores in order to predict without its data."""
        return {"task": self.task, "classes": self.names, "colors": self.get_palette()[: len(self)]}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "ClassTable":
        entries = enumerate(zip(record["classes"], record["colors"], strict=True))
        return cls([Label(name, n, tuple(color)) for n, (name, color) in entries], "the run")

    def find_indices(self, names: Sequence[str]) -> list[int | None]:
        """Return the class index of each of `names`, or None if it is unknown.

        A background that this table lacks maps to void.
        """
        indices = {BACKGROUND: VOID} | {
            normalize_name(name): n for n, name in enumerate(self.names)
        }
        exact_indices = {name: index for index, name in enumerate(self.names)}
        return [exact_indices.get(name, indices.get(normalize_name(name))) for name in names]


class AssumedClasses(ClassTable):
    """The default table of two classes, for binary masks without a class list."""

    is_assumed = True

    def __init__(self, missing_path: object) -> None:
        super().__init__([Label(BACKGROUND, 0), Label("object", 1)], missing_path)


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with each run of separators as one space."""
    return re.sub(r"[\s_:#\"-]+", " ", name.casefold()).strip()


def is_void_name(name: str) -> bool:
    return bool(VOID_NAMES.fullmatch(normalize_name(name)))


def _generate_color(index: int) -> Color:
    hue = (0.58 + index * 0.381966) % 1  # steps of the golden angle keep the hues distinct
    rgb = colorsys.hsv_to_rgb(hue, (0.55, 0.9)[index % 2], (0.95, 0.6, 0.8)[index % 3])
    return tuple(round(255 * channel) for channel in rgb)
