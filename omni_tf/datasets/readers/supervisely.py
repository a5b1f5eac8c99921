"""Read the output of Supervisely's app `Export as masks`."""

from pathlib import Path

from omni_tf.datasets.classes import BACKGROUND, ClassTable, Label
from omni_tf.datasets.dataset import Dataset, list_image_files, pair_by_name, split_suffix
from omni_tf.datasets.readers.shapes import normalize_class_name, report_parse_errors
from omni_tf.datasets.readers.split_names import infer_roles
from omni_tf.datasets.readers.unannotated import find_blank_masks, resolve_unannotated
from omni_tf.runtime.files import read_json


def read_supervisely(root: Path, unannotated: str | None) -> Dataset | None:
    """Return the dataset in `root`, or None without a color map and `masks_machine` directory."""
    color_map = root / "obj_class_to_machine_color.json"
    if not color_map.is_file():
        return None
    directories = {
        path.parent.relative_to(root).as_posix(): path.parent
        for path in sorted(root.rglob("masks_machine"))
        if "__MACOSX" not in path.relative_to(root).parts
    }
    if not directories:
        return None
    dataset = Dataset(root, "Supervisely masks", _read_color_map(color_map))
    roles = infer_roles(directories, dataset.notes)
    for name, directory in directories.items():
        images, masks = (
            [(split_suffix(file)[0], parent / file) for file in list_image_files(parent)]
            for parent in (directory / "img", directory / "masks_machine")
        )
        pairs, problems = pair_by_name(images, masks, ())
        dataset.problems += problems
        for _, image in images:
            dataset.add_example(roles[name], image, pairs.get(image))
    resolve_unannotated(dataset, find_blank_masks(dataset), unannotated)
    return dataset


def _read_color_map(path: Path) -> ClassTable:
    with report_parse_errors(path, "Supervisely's color map"):
        colors = [(BACKGROUND, (0, 0, 0))]
        colors += [
            (normalize_class_name(name), tuple(color)) for name, color in read_json(path).items()
        ]
        # Gray levels are class indices, and too dark to serve as a palette.
        if all(len(set(color)) == 1 for _, color in colors):
            return ClassTable([Label(name, color[0]) for name, color in colors], path)
        return ClassTable([Label(name, n, color) for n, (name, color) in enumerate(colors)], path)
