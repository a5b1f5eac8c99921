"""A simulated annotator, who derives clicks, scribbles, boxes and tags from true masks.

The seconds of each action are assumptions. That of a mask is what Bearman et al. timed on VOC.
"""

import csv
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from omni_tf.datasets.classes import BACKGROUND, VOID
from omni_tf.datasets.readers.class_lists import read_class_list
from omni_tf.runtime.files import write_json

SECONDS = {"masks": 240, "clicks": 2, "scribbles": 4, "boxes": 7, "tags": 1}  # of one action
CLICKS_PER_IMAGE, CLICK_DISTANCE = 10, 40
STROKES_PER_CLASS, STROKE_STEPS, STROKE_STEP_LENGTH = 2, 20, 4
MIN_OBJECT_AREA = 16


def compute_depths(mask: np.ndarray) -> dict[int, np.ndarray]:
    """Return, for each class, weights of its pixels that favor those far from its edges."""
    regions = {label: mask == label for label in np.unique(mask).tolist() if label != VOID}
    return {n: r * ndimage.uniform_filter(r / 1, 9).clip(0) ** 4 for n, r in regions.items()}


def sample_position(weights: np.ndarray, rng: np.random.Generator) -> tuple[int, int]:
    index = rng.choice(weights.size, p=weights.ravel() / weights.sum())
    return divmod(int(index), weights.shape[1])


def place_clicks(mask: np.ndarray, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Return (y, x) of clicks in random classes, apart from the other clicks of their class."""
    weights = sum(depth / depth.sum() for depth in compute_depths(mask).values())
    clicks, (rows, columns) = [], np.indices(mask.shape, sparse=True)
    while len(clicks) < CLICKS_PER_IMAGE and weights.any():
        y, x = sample_position(weights, rng)
        clicks.append((y, x))
        weights *= (np.hypot(rows - y, columns - x) > CLICK_DISTANCE) | (mask != mask[y, x])
    return clicks


def draw_scribbles(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask with strokes that run along the inside of each class, and else void."""
    scribbles = np.full_like(mask, VOID)
    for label, depth in compute_depths(mask).items():
        canvas = Image.new("1", mask.shape[::-1])
        for _ in range(STROKES_PER_CLASS):
            y, x = sample_position(depth, rng)
            path, angle = [complex(x, y)], rng.uniform(0, 2 * np.pi)
            for _ in range(STROKE_STEPS):
                turns = np.linspace(-1, 1, 9) * (np.pi if len(path) == 1 else 1)
                points = path[-1] + STROKE_STEP_LENGTH * np.exp(1j * (angle + turns))
                depths = ndimage.map_coordinates(depth, [points.imag, points.real], order=0)
                best = np.argmax(depths * (1 - 0.05 * np.abs(turns)))
                if depths[best]:
                    path, angle = [*path, points[best]], angle + turns[best]
            ImageDraw.Draw(canvas).line([(p.real, p.imag) for p in (*path, path[-1])], 1, 3)
        scribbles[np.asarray(canvas) & (mask == label)] = label
    return scribbles


def find_boxes(mask: np.ndarray, label: int) -> list[list[int]]:
    """Return (left, top, width, height) of each connected region of the class."""
    regions = ndimage.label(mask == label, np.ones((3, 3)))[0]
    areas = np.bincount(regions.ravel())[1:]
    return [
        [x.start, y.start, x.stop - x.start, y.stop - y.start]
        for (y, x), area in zip(ndimage.find_objects(regions), areas, strict=True)
        if area >= MIN_OBJECT_AREA
    ]


def read_mask(image: Path) -> np.ndarray:
    return np.asarray(Image.open(image.parents[1] / "masks" / f"{image.stem}.png"))


def write_table(path: Path, rows: Sequence[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_annotated_data(
    source: Path, image_counts: Mapping[str, int], root: Path
) -> tuple[list[Path], int]:
    """Copy `source` with each kind of annotation on that many of its training images.

    Return the values of --data and the annotator's seconds. `val` and `test` keep their masks.
    """
    shutil.rmtree(root, ignore_errors=True)
    data, rng, seconds = root / "data", np.random.default_rng(0), 0
    for directory in "val", "test", "train/images":
        shutil.copytree(source / directory, data / directory, copy_function=shutil.copyfile)
    names = read_class_list(shutil.copyfile(source / "classes.txt", data / "classes.txt")).names
    (masks := data / "train/masks").mkdir()
    all_images = remaining = sorted((source / "train/images").iterdir())
    tables = {"clicks": [("image", "x", "y", "class")], "tags": [("image", "class")]}
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": n, "name": k} for n, k in enumerate(names) if k != BACKGROUND]
    for kind, count in image_counts.items():
        candidates = all_images if kind == "tags" else remaining
        count = min(count, len(candidates))
        images = [candidates[int((n + 0.5) * len(candidates) / count)] for n in range(count)]
        remaining = [image for image in remaining if image not in images]
        for image in images:
            mask, action_count = read_mask(image), 1
            labels = np.setdiff1d(mask, VOID).tolist()
            if kind == "masks":
                Image.fromarray(mask).save(masks / f"{image.stem}.png")
            elif kind == "scribbles":
                Image.fromarray(draw_scribbles(mask, rng)).save(masks / f"{image.stem}.png")
                action_count = STROKES_PER_CLASS * len(labels)
            elif kind == "clicks":
                clicks = place_clicks(mask, rng)
                tables[kind] += [(image.name, x, y, names[mask[y, x]]) for y, x in clicks]
                action_count = len(clicks)
            elif kind == "tags":
                tables[kind] += [(image.name, names[label]) for label in labels]
                action_count = len(coco["categories"])
            else:
                (root / "boxes").mkdir(exist_ok=True)
                shutil.copyfile(image, root / "boxes" / image.name)
                size = dict(zip(("height", "width"), mask.shape, strict=True))
                coco["images"].append({"id": image.stem, "file_name": image.name, **size})
                boxes = [
                    {"image_id": image.stem, "category_id": category["id"], "bbox": box}
                    for category in coco["categories"]
                    for box in find_boxes(mask, category["id"])
                ]
                coco["annotations"] += boxes
                action_count = len(boxes)
            seconds += SECONDS[kind] * action_count
    for kind, file_name in ("clicks", "points.csv"), ("tags", "tags.csv"):
        if kind in image_counts:
            write_table(data / file_name, tables[kind])
    if coco["images"]:
        write_json(root / "boxes/instances.json", coco)
    return [data, root / "boxes"] if coco["images"] else [data], seconds
