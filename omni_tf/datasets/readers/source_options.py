"""The options that the readers share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceOptions:
    """Options that change how a source is read."""

    thesis: bool = False  # the thesis's split, background class and nearest resize
    full_size: bool = False  # `--data cityscapes` otherwise stores its images at 512x256
    # How to treat exported images without annotations: "unlabeled", "background" or None (unset).
    unannotated: str | None = None
    lines: str | None = None  # what lines and points are: "scribbles", "objects" or None (unset)
    # For a migrated run, whose classes and digests come from masks and outlines alone.
    ignores_weak_labels: bool = False
