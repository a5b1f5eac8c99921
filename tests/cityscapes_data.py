"""Generated data in the layout of Cityscapes."""

import zipfile
from pathlib import Path

import numpy as np
from cityscapesscripts.helpers.labels import id2label
from helpers import save_image

SIZE = (48, 96)
COUNTS = {"train": 8, "val": 4, "test": 2, "train_extra": 3}
ID_COLORS = np.random.default_rng(0).integers(256, size=(34, 3), dtype=np.uint8)


def make_street(seed):
    """Return an image, labelIds and instanceIds of random rectangles, some of them crowds."""
    rng = np.random.default_rng(seed)
    instances = np.full(SIZE, 7, np.uint16)
    for index in range(30):
        label = int(rng.choice([n for n in range(34) if n != 31]))  # the class `train` is absent
        top, left, height, width = rng.integers([0, 0, 3, 3], [*SIZE, 30, 40])
        is_instance = id2label[label].hasInstances and rng.random() < 0.8
        instances[top : top + height, left : left + width] = (
            label * 1000 + index if is_instance else label
        )
    label_ids = np.uint8(np.where(instances >= 1000, instances // 1000, instances))
    return ID_COLORS[label_ids], label_ids, instances


def write_tree(root):
    """Write the unpacked downloads. The last number in each file name is the image's seed."""
    splits = [split for split, count in COUNTS.items() for _ in range(count)]
    for seed, split in enumerate(splits):
        image, label_ids, instances = make_street(seed)
        city = ("aachen", "bad-honnef")[seed % 2]
        stem = f"{split}/{city}/{city}_000000_{seed:06}"
        annotation_type = "gtCoarse" if split == "train_extra" else "gtFine"
        save_image(root / f"leftImg8bit/{stem}_leftImg8bit.png", image)
        prefix = root / f"{annotation_type}/{stem}_{annotation_type}"
        is_placeholder = split == "test"
        save_image(Path(f"{prefix}_labelIds.png"), label_ids % 4 if is_placeholder else label_ids)
        save_image(Path(f"{prefix}_instanceIds.png"), instances)
        save_image(Path(f"{prefix}_color.png"), image)
        Path(f"{prefix}_polygons.json").write_text("{}")
    black_image_name = "leftImg8bit/train_extra/troisdorf/troisdorf_000000_000073_leftImg8bit.png"
    save_image(root / black_image_name, np.zeros((*SIZE, 3), np.uint8))
    return root


def write_zips(tree, directory):
    directory.mkdir()
    for path in sorted(path for path in tree.rglob("*") if path.is_file()):
        annotation_type, split, *_ = path.relative_to(tree).parts
        suffix = "_trainextra" if split == "train_extra" else "_trainvaltest"
        name = annotation_type if annotation_type == "gtCoarse" else annotation_type + suffix
        with zipfile.ZipFile(directory / f"{name}.zip", "a", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, path.relative_to(tree))
    return directory


def parse_seed(name):
    return int(str(name).split("_000000_")[1][:6])
