"""Detect the native formats of annotation tools."""

from pathlib import Path

from omni_tf.datasets.dataset import Dataset, list_visible_files
from omni_tf.datasets.readers.cvat_xml import read_cvat_xml
from omni_tf.datasets.readers.labelme import read_labelme
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.datasets.readers.supervisely import read_supervisely
from omni_tf.datasets.readers.yolo import read_yolo


def read_tool_files(root: Path, options: SourceOptions) -> Dataset | None:
    """Return the Supervisely, labelme, CVAT XML or YOLO dataset in `root`, or None."""
    names = list_visible_files(root)

    def list_files(suffix: str) -> list[Path]:
        paths = (root / name for name in names if name.lower().endswith(suffix))
        return list(filter(Path.is_file, paths))

    return (
        read_supervisely(root, options.unannotated)
        or read_labelme(root, list_files(".json"), options)
        or read_cvat_xml(root, list_files(".xml"), options)
        or read_yolo(root, list_files(".txt"), options)
    )
