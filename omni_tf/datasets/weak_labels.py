"""Annotations that are cheaper than a mask, as the readers find them."""

from typing import NamedTuple

# The kinds of annotation. A partial mask is of a source that does not tell all classes apart.
MASK, PARTIAL_MASK = "mask", "mask of other classes"
SCRIBBLES, CLICKS, BOXES, TAGS = "scribbles", "clicks", "boxes", "tags"
DENSE_KINDS = MASK, PARTIAL_MASK
MIN_VOID_FRACTION = 0.75  # from which a mask counts as scribbles


class Click(NamedTuple):
    x: int
    y: int
    name: str  # of the class
    location: str  # the file and row, for error messages


class Box(NamedTuple):
    """An object's extent. The coordinates are of pixel edges, so `right - left` is its width."""

    left: float
    top: float
    right: float
    bottom: float
    name: str

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)


class Tag(NamedTuple):
    name: str
    location: str


class WeakLabels(NamedTuple):
    """The clicks, boxes and tags of one image, with the class names of its source."""

    clicks: tuple[Click, ...] = ()
    boxes: tuple[Box, ...] = ()
    tags: tuple[Tag, ...] = ()
    kind: str = ""  # of the image's annotation as a whole, if its shapes tell

    @property
    def is_empty(self) -> bool:
        return not (self.clicks or self.boxes or self.tags)
