"""Error messages for unreadable data: the detected format, and how to convert it."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from omni_tf.datasets.dataset import list_visible_files, split_suffix
from omni_tf.datasets.readers import cityscapes_files
from omni_tf.datasets.readers.coco_files import SNIFFED_BYTES
from omni_tf.runtime.files import read_file_header
from omni_tf.runtime.messages import format_truncated_list

MAX_SNIFFED_FILES = 20
LABEL_STUDIO_HINT = (
    "Export the project as `COCO with Images`; brush labels need `Brush labels to COCO`."
)
# Hints by a pattern that matches the end of a file name.
HINTS_BY_NAME = {
    r"task-\d+-annotation-\d+-by-.*\.(png|npy)": (
        f"Label Studio's brush masks, whose names do not identify their images. {LABEL_STUDIO_HINT}"
    ),
    r"leftImg8bit.*\.zip": (
        f"the Cityscapes zips. Set {cityscapes_files.ENVIRONMENT_VARIABLE} to that directory "
        "and use --data cityscapes."
    ),
    r"\.(nii|nii\.gz|dcm|nrrd|mha|mhd)": "medical volumes. Save each slice as a TIFF or a PNG.",
    r"_seg\.npy": "Cellpose's _seg.npy files. In Cellpose, save the masks as PNG (`--save_png`).",
    r"\.(mat|npy|npz|h5|hdf5)": "arrays instead of images. Save each one as a PNG or a TIFF.",
    r"\.\w{3,4}\.(gz|bz2|xz)": "compressed files. Unpack them.",
}
# Hints by a pattern that matches the content of a JSON, CSV or XML file.
HINTS_BY_CONTENT = {
    rb"shape_attributes|_via_": "VIA's annotations. In VIA, choose Annotation, Export as COCO.",
    rb'"geometryType"|"geometry_config"': (
        "a Supervisely project. Download it with the app `Export as masks`, with machine masks, "
        "or with `Export to COCO mask`. Both keep holes."
    ),
    rb'"(brush|polygon)labels"': f"Label Studio's native JSON. {LABEL_STUDIO_HINT}",
    rb"(?i)\A[^\n{<]*(encoded_?pixels|\brle|annotation\W|segmentation)[^\n]*\n.*?(\d+ \d+ ){2}": (
        "masks as run lengths in a CSV, which does not say whether they count rows or columns. "
        "Save each mask as a PNG with its image's name, or convert them to COCO JSON."
    ),
    rb"<Vertex |<Coordinate ": (
        "outlines in the XML of ImageScope or ASAP. Rasterize them, and save each mask as a PNG "
        "or TIFF with its image's name and size."
    ),
}


def detect_unsupported_format(root: Path, names_only: bool = False) -> str:
    """Return the hint for a known unsupported format in `root`, or an empty string."""
    names = list_visible_files(root)
    for pattern, hint in list(HINTS_BY_NAME.items())[: 1 if names_only else None]:
        if any(re.search(f"{pattern}$", name) for name in names):
            return hint
    if names_only:
        return ""
    text_files = [name for name in names if split_suffix(name)[1] in (".json", ".csv", ".xml")]
    paths = (root / name for name in sorted(text_files, key=len)[:MAX_SNIFFED_FILES])
    prefixes = [read_file_header(path, SNIFFED_BYTES) for path in paths if path.is_file()]
    for signature, hint in HINTS_BY_CONTENT.items():
        if any(re.search(signature, prefix) for prefix in prefixes):
            return hint
    return ""


def describe_unknown_format(root: Path, source: object) -> str:
    """Return the error message for a directory that no reader accepts."""
    if hint := detect_unsupported_format(root):
        return f"--data {source} contains {hint}"
    directories: dict[str, list[str]] = defaultdict(list)
    for name in list_visible_files(root):
        directory, _, file = name.rpartition("/")
        directories[directory].append(file)
    lines = []
    for directory, files in sorted(directories.items(), key=lambda item: -len(item[1])):
        types = Counter(split_suffix(file)[1] or "other" for file in files).most_common()
        counts = format_truncated_list([f"{count:,} {suffix}" for suffix, count in types], 4)
        lines.append(f"{directory or '.'}/: {counts}, such as {files[0]}")
    return (
        f"--data {source} has no images with labels that could be paired. It contains"
        + (":\n  " + format_truncated_list(lines, 10, "\n  ") + "\n" if lines else " no files. ")
        + "A mask needs its image's name or number, optionally with an extra word. To select the "
        'files, add --images "PATTERN" --masks "PATTERN", as in --images "raw/*.jpg". If '
        "nothing is labeled yet, `omni-tf suggest --data` chooses the first images to label."
    )
