"""Build a dataset from any tool's shapes: cached masks, and the boxes and clicks beside them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from omni_tf.datasets import weak_labels
from omni_tf.datasets.classes import BACKGROUND, VOID, ClassTable, Label
from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.cache import get_file_signature
from omni_tf.datasets.readers.coco_files import ImageResolver
from omni_tf.datasets.readers.shapes import (
    BOX,
    LINE,
    LINE_MARGIN,
    OUTLINE,
    POINTS,
    AnnotatedImage,
    Shape,
    build_box,
    build_placeholder,
    draw_line,
    draw_points,
    list_class_names,
    rasterize_mask,
    rasterize_points,
)
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.datasets.readers.unannotated import resolve_unannotated
from omni_tf.datasets.weak_labels import Box, Click, WeakLabels
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import (
    compute_fingerprint,
    ensure_cached_directory,
    read_json,
    write_json,
)
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.runtime.parallel import map_in_threads

VERSION = 5  # increment whenever rasterization changes
SCRIBBLES, OBJECTS = "scribbles", "objects"  # the values of --lines

ParseFunction = Callable[[], tuple[list[str], list[AnnotatedImage]]]


def build_rasterized_dataset(
    root: Path,
    layout: str,
    files: Sequence[Path],
    parse: ParseFunction,
    options: SourceOptions,
    extract_image: Callable[[Path], Path | None] | None = None,
) -> Dataset:
    """Return the dataset whose class names and shapes `parse` reads from `files`.

    `extract_image` returns the image embedded in an annotation file, if it has one.
    """
    directory = ensure_cached_directory(
        f"coco-{compute_fingerprint(root, options.lines, options.ignores_weak_labels)}",
        (VERSION, [(path, get_file_signature(path)) for path in files]),
        lambda output_directory: _rasterize_all(*parse(), options, output_directory),
    )
    index = read_json(directory / "index.json")
    dataset = Dataset(root, layout, _build_class_table(index["classes"], files[0]))
    label_files = {Path(entry[0]) for entry in index["drawings"]}
    has_sidecars = bool(extract_image) or all(f.suffix.lower() == ".txt" for f in label_files)
    resolver = ImageResolver(dataset, sorted(label_files), has_sidecars)

    def has_image_file(name: str, file: Path) -> bool:
        matches = resolver.find_images(name, file)
        # An image beside another annotation file of its name belongs to that file.
        sidecars = {(root / match).with_suffix(file.suffix) for match in matches} & label_files
        return len(matches) == 1 and sidecars <= {file}

    for path, name, role, mask_name, (clicks, boxes, _, kind) in index["drawings"]:
        file, mask = Path(path), directory / mask_name if mask_name else None
        weak = WeakLabels((*map(Click._make, clicks),), (*map(Box._make, boxes),), (), kind)
        if extract_image and not has_image_file(name, file) and (image := extract_image(file)):
            name = file.relative_to(root).with_suffix(image.suffix).as_posix()
            example = Example(name, image, mask, annotation_path=file, weak_labels=weak)
            getattr(dataset, resolver.get_role(file)).append(example)
        elif resolved := resolver.register_image(name, file):
            dataset.add_example(role or resolved[0], resolved[1], mask, file, weak)
    resolver.add_unlisted_images()
    blank_masks = {directory / mask_name for mask_name in index["unannotated"]}
    blank_names = {example.name for example in dataset.examples if example.mask in blank_masks}
    # Scribbles mark the background too, so an image without any is not labeled yet.
    default = "unlabeled" if index["is_sparse"] else None
    resolve_unannotated(dataset, blank_names, options.unannotated or default)
    return dataset


def _build_class_table(names: Sequence[str], origin: Path) -> ClassTable:
    return ClassTable([Label(name, value) for value, name in enumerate(names)], origin)


def _rasterize_all(
    names: list[str], images: list[AnnotatedImage], options: SourceOptions, directory: Path
) -> None:
    origin = images[0].file if images else directory
    if options.ignores_weak_labels:
        used_names, images = list_class_names(images), list(map(_convert_to_placeholders, images))
        has_list = any(image.has_class_list for image in images)
        voided_names = set() if has_list else {*used_names} - {*list_class_names(images)}
        names = [name for name in names if name not in voided_names]
    has_scribbles = (options.lines or _infer_line_meaning(images)) == SCRIBBLES
    annotated = [image for image in images if image.shapes]
    is_sparse = has_scribbles and all(map(_has_strokes, annotated))
    has_background = not is_sparse or BACKGROUND in list_class_names(images)
    classes = list(dict.fromkeys([BACKGROUND] * has_background + names))
    if images and len(classes) < 2:
        hint = "Add strokes or clicks labeled `background`." * is_sparse
        raise UserError(f"{origin} and the other files annotate fewer than two classes. {hint}")
    _build_class_table(classes, origin)  # validates the class count
    entries = [
        (image, "" if image.shapes is None else f"{n}.png") for n, image in enumerate(images)
    ]

    def write_mask(entry: tuple[AnnotatedImage, str]) -> str:
        image, mask_name = entry
        drawable = [_to_outline(shape, has_scribbles) for shape in image.shapes or ()]
        fill = VOID if has_scribbles and _has_strokes(image) else 0
        return rasterize_mask(image._replace(shapes=drawable), classes, directory / mask_name, fill)

    jobs = [entry for entry in entries if entry[1]]
    problems = track_progress(map_in_threads(write_mask, jobs), len(jobs), "rasterizing masks")
    raise_errors(list(filter(None, problems)))
    index: dict[str, Any] = {"classes": classes, "is_sparse": is_sparse}
    index["unannotated"] = [mask for image, mask in jobs if not (image.shapes or image.is_reviewed)]
    index["drawings"] = [
        (str(image.file), image.image, image.role, mask, _collect_weak_labels(image, has_scribbles))
        for image, mask in entries
    ]
    write_json(directory / "index.json", index)


def _has_strokes(image: AnnotatedImage) -> bool:
    return any(shape.kind in (LINE, POINTS) and shape.name for shape in image.shapes or ())


def _infer_line_meaning(images: Sequence[AnnotatedImage]) -> str:
    """Return whether lines and points are SCRIBBLES or OBJECTS. Raise if it is ambiguous."""
    if not (stroked := list(filter(_has_strokes, images))):
        return OBJECTS
    shapes = [shape for image in images for shape in image.shapes or ()]
    stroke_names = {shape.name for shape in shapes if shape.kind in (LINE, POINTS)}
    has_only_points = all(shape.kind == POINTS for shape in shapes)
    if BACKGROUND in stroke_names or (has_only_points and len(stroke_names) > 2):
        return SCRIBBLES
    raise UserError(
        f"{stroked[0].file} has lines or points, and none of them is labeled `background`. Add "
        "--lines scribbles if they only mark some pixels of their class, or --lines objects if "
        "they trace all thin or small objects, and all other pixels are background."
    )


def _convert_to_placeholders(image: AnnotatedImage) -> AnnotatedImage:
    def convert_shape(shape: Shape) -> Shape:
        is_stroke = shape.kind in (LINE, POINTS)
        outline = build_box(shape.outline, LINE_MARGIN) if is_stroke else shape.outline
        return shape if shape.kind == OUTLINE else build_placeholder(outline)

    return image._replace(shapes=image.shapes and list(map(convert_shape, image.shapes)))


def _to_outline(shape: Shape, has_scribbles: bool) -> Shape:
    """Return the area that `shape` paints. That of a box is void, and a click has none."""
    if shape.kind == OUTLINE:
        return shape
    if shape.kind == BOX:
        return build_placeholder(shape.outline)
    if shape.kind == POINTS and has_scribbles:
        return build_placeholder([[]])
    width = 1 if has_scribbles else 2 * LINE_MARGIN
    draw_shape = partial(draw_line, width=width) if shape.kind == LINE else draw_points
    return shape._replace(outline=partial(rasterize_points, draw_shape, shape.outline))


def _collect_weak_labels(image: AnnotatedImage, has_scribbles: bool) -> WeakLabels:
    clicks, boxes = [], []
    for number, shape in enumerate(image.shapes or (), 1):
        if shape.kind == BOX and shape.name and shape.name != BACKGROUND:
            corners = np.reshape(shape.outline, (-1, 2))
            boxes.append(
                Box._make([*corners.min(0).tolist(), *corners.max(0).tolist(), shape.name])
            )
        elif shape.kind == POINTS and shape.name and has_scribbles:
            location = f"{image.file}, shape {number} of {image.image}"
            # Tools let a point lie on the far edge of the last pixel.
            points = np.where(shape.outline == image.size[::-1], shape.outline - 1, shape.outline)
            clicks += [Click(math.floor(x), math.floor(y), shape.name, location) for x, y in points]
    shape_kinds = {shape.kind for shape in image.shapes or () if shape.name}
    kind = weak_labels.BOXES if boxes and shape_kinds == {BOX} else weak_labels.MASK
    if has_scribbles and _has_strokes(image):
        kind = weak_labels.CLICKS if shape_kinds == {POINTS} else weak_labels.SCRIBBLES
    return WeakLabels(tuple(clicks), tuple(boxes), (), kind)
