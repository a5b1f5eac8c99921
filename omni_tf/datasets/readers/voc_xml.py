"""Read the boxes in PASCAL VOC's XML, as labelImg and Roboflow write it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from omni_tf.datasets.dataset import Dataset, list_visible_files
from omni_tf.datasets.readers.coco_files import SNIFFED_BYTES
from omni_tf.datasets.readers.rasterized import build_rasterized_dataset
from omni_tf.datasets.readers.shapes import (
    BOX,
    AnnotatedImage,
    Shape,
    build_box,
    list_class_names,
    normalize_class_name,
    report_parse_errors,
)
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.runtime.files import read_file_header

FORMAT = "PASCAL VOC XML"


def read_voc_xml(root: Path, options: SourceOptions) -> Dataset | None:
    """Return the dataset in `root`, or None if none of its XML files has a box."""
    paths = (root / name for name in list_visible_files(root) if name.lower().endswith(".xml"))
    xml_files = filter(Path.is_file, paths)
    headers = {file: read_file_header(file, SNIFFED_BYTES) for file in xml_files}
    if not any(b"<bndbox>" in header for header in headers.values()):
        return None
    files = [file for file, text in headers.items() if b"</size>" in text or b"<bndbox>" in text]
    return build_rasterized_dataset(root, FORMAT, files, partial(_parse_files, files), options)


def _parse_files(files: Sequence[Path]) -> tuple[list[str], list[AnnotatedImage]]:
    annotated_images = list(map(_parse_file, files))
    return sorted(list_class_names(annotated_images)), annotated_images


def _parse_file(file: Path) -> AnnotatedImage:
    with report_parse_errors(file, FORMAT):
        tree = ElementTree.parse(file).getroot()
        height, width = (int(float(tree.findtext(f"size/{k}", ""))) for k in ("height", "width"))
        shapes = list(map(_parse_object, tree.findall("object")))
    # Tools pair the files by name, and leave `filename` as it is when both are renamed.
    image = PurePosixPath(tree.findtext("filename", "").strip().replace("\\", "/"))
    name = image.name if image.stem == file.stem else file.stem
    return AnnotatedImage(file, name, (height, width), shapes, is_reviewed=True)


def _parse_object(element: ElementTree.Element) -> Shape:
    keys = "xmin", "ymin", "xmax", "ymax"
    left, top, right, bottom = (float(element.findtext(f"bndbox/{key}", "")) for key in keys)
    name = normalize_class_name(element.findtext("name", "").strip())
    # The first pixel is number 1, and both ends belong to the box.
    return Shape(build_box([(left - 1, top - 1), (right, bottom)]), name, kind=BOX)
