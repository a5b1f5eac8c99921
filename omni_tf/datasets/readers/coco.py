"""Read COCO JSON with polygons, run-length encodings and boxes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.readers.coco_files import PARSE_ERRORS, find_coco_files, require_unique_ids
from omni_tf.datasets.readers.rasterized import build_rasterized_dataset
from omni_tf.datasets.readers.shapes import (
    BOX,
    AnnotatedImage,
    Shape,
    build_box,
    normalize_class_name,
)
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.runtime.files import read_json
from omni_tf.runtime.messages import UserError, format_truncated_list

# The paths of the official dataset and of CVAT, then those of Roboflow.
PATTERNS = ("annotations/instances_*.json", "*/_annotations.coco.json")


def read_coco(root: Path, options: SourceOptions) -> Dataset | None:
    """Return the COCO dataset in `root`, or None if it has no COCO file."""
    files = find_coco_files(root, PATTERNS)
    if not files:
        return None
    return build_rasterized_dataset(root, "COCO JSON", files, lambda: _parse_files(files), options)


def _parse_files(files: Sequence[Path]) -> tuple[list[str], list[AnnotatedImage]]:
    classes: list[str] = []
    annotated_images = []
    for file in files:
        try:
            document = read_json(file)
            require_unique_ids(document)
            names, images = _read_class_names(document), document["images"]
            # Some tools list an image once for each time that it was opened.
            file_names = {image["id"]: image["file_name"] for image in images}
            annotations, shapes = document.get("annotations", []), defaultdict(list)
            image_ids = {annotation["image_id"] for annotation in annotations}
            if missing_ids := format_truncated_list(list(image_ids - file_names.keys())):
                raise ValueError(f"annotations refer to the missing image ids {missing_ids}")
            for annotation in annotations:
                shapes[file_names[annotation["image_id"]]].append(_parse_shape(annotation, names))
            classes += names.values()
            sized_images = (i for i in images if i.get("height") and i.get("width"))
            sizes = {i["file_name"]: (int(i["height"]), int(i["width"])) for i in sized_images}
            for name in dict.fromkeys(file_names.values()):
                if shapes[name] and name not in sizes:
                    raise ValueError(f"{name} has annotations, but no width and height")
                # A file without any annotation lists images whose labels are withheld. Label
                # Studio writes a null size only for a task that has no annotation.
                is_labeled = annotations and name in sizes
                size = sizes.get(name, (0, 0))
                image_shapes = shapes[name] if is_labeled else None
                annotated_images.append(
                    AnnotatedImage(file, name, size, image_shapes, has_class_list=True)
                )
        except PARSE_ERRORS as error:
            raise UserError(f"{file} is not valid COCO JSON: {error!r}.") from error
    return classes, annotated_images


def _parse_shape(annotation: dict[str, Any], names: dict[Any, str]) -> Shape:
    name = names[annotation["category_id"]]
    if annotation.get("segmentation"):
        return Shape(annotation["segmentation"], name)
    left, top, width, height = annotation["bbox"]
    attributes = annotation.get("attributes")  # CVAT's
    degrees = float(attributes.get("rotation", 0)) if isinstance(attributes, dict) else 0
    corners = [(left, top), (left + width, top + height)]
    return Shape(build_box(corners, degrees=degrees), name, kind=BOX)


def _read_class_names(document: dict[str, Any]) -> dict[Any, str]:
    """Return the names by category id, without the supercategory that Roboflow adds."""
    categories = sorted(document.get("categories", []), key=lambda category: category["id"])
    used_ids = {annotation["category_id"] for annotation in document.get("annotations", [])}
    supercategories = {
        c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]
    }
    return {
        c["id"]: normalize_class_name(c["name"])
        for c in categories
        if c["id"] in used_ids or c["name"] not in supercategories
    }
