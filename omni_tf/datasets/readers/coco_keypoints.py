"""Read COCO keypoint JSON. Each pose instance is cropped once and cached as an image."""

import mmap
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from omni_tf.datasets.dataset import Dataset, Example
from omni_tf.datasets.decoding.cache import InMemoryImage, get_file_signature
from omni_tf.datasets.decoding.images import DECODING_ERRORS, Resolution, read_image_size
from omni_tf.datasets.readers.coco_files import (
    PARSE_ERRORS,
    ImageResolver,
    find_coco_files,
    require_unique_ids,
)
from omni_tf.datasets.skeleton import Skeleton
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.files import compute_fingerprint, get_cache_root, read_json, write_atomically
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.runtime.parallel import map_in_threads

PATTERNS = ("annotations/person_keypoints_*.json", "*/_annotations.coco.json")
MARGIN_FRACTION = 0.125  # of the instance's longer side, on each side
MIN_UNLABELED_SIZE = 64  # pixels along the longer side; COCO gives smaller instances no joints
Box = tuple[int, int, int, int]  # left, top, right, bottom


class PoseInstance(NamedTuple):
    location: str
    points: np.ndarray  # x and y by joint; NaN where not annotated
    corners: np.ndarray  # of the bounding box; empty if there is none


def read_coco_keypoints(root: Path) -> Dataset | None:
    """Return the keypoint dataset in `root`, or None if it has no keypoint file.

    The official dataset also has instance masks, which take precedence.
    """
    files = [file for file in find_coco_files(root, PATTERNS) if _has_keypoints(file)]
    if not files or any(root.glob("annotations/instances_*.json")):
        return None
    documents = [_parse_file(file) for file in files]
    skeleton = documents[0][0]
    dataset = Dataset(root, "COCO keypoints", skeleton, notes=[skeleton.describe_flip()])
    resolver = ImageResolver(dataset, files)
    crops: dict[Path, list[tuple[Path, Box]]] = defaultdict(list)
    for file, (file_skeleton, images) in zip(files, documents, strict=True):
        if file_skeleton.names != skeleton.names:
            raise UserError(f"{file} and {files[0]} name different keypoints.")
        for name, instances in images:
            if resolved := resolver.register_image(name, file):
                crops[resolved[1]] += _add_instances(dataset, *resolved, instances, file)
    resolver.add_unlisted_images()
    jobs = [job for job in crops.items() if not all(path.exists() for path, _ in job[1])]
    list(track_progress(map_in_threads(_write_crops, jobs), len(jobs), "cropping instances"))
    return dataset


def _has_keypoints(file: Path) -> bool:
    with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return bool(re.search(rb'"keypoints"\s*:\s*\[\s*["\d-]', text))


def _parse_file(file: Path) -> tuple[Skeleton, list[tuple[str, list[PoseInstance]]]]:
    location, problems = str(file), []
    try:
        document = read_json(file)
        require_unique_ids(document)
        categories = {c["id"]: c for c in document["categories"] if c.get("keypoints")}
        if len({tuple(category["keypoints"]) for category in categories.values()}) != 1:
            raise ValueError("its categories must name one list of `keypoints`")
        category = next(iter(categories.values()))
        names, bones = [str(name) for name in category["keypoints"]], category.get("skeleton") or []
        index_base = 0 if any(0 in bone for bone in bones) else 1  # COCO counts joints from 1
        bones = [(int(a) - index_base, int(b) - index_base) for a, b in bones]
        if len(set(names)) < len(names) or not all(0 <= n < len(names) for b in bones for n in b):
            raise ValueError(
                f"category {category['id']} repeats a keypoint, or links a missing one"
            )
        instances: dict[Any, list[PoseInstance]] = {image["id"]: [] for image in document["images"]}
        for index, annotation in enumerate(document.get("annotations", []), 1):
            try:
                location = f"{file}, annotation {annotation.get('id', f'number {index}')}"
                if annotation["image_id"] not in instances:
                    raise ValueError(f"no image has the id {annotation['image_id']}")
                if annotation["category_id"] in categories and not annotation.get("iscrowd"):
                    instance = _parse_instance(annotation, len(names), location)
                    instances[annotation["image_id"]].append(instance)
            except PARSE_ERRORS as error:
                problems.append(f"{location} is not valid: {error!r}.")
        images = [(str(image["file_name"]), instances[image["id"]]) for image in document["images"]]
    except PARSE_ERRORS as error:
        raise UserError(f"{file} is not valid COCO keypoint JSON: {error!r}.") from error
    raise_errors(problems)
    return Skeleton(names, bones, file), images


def _parse_instance(annotation: dict[str, Any], joint_count: int, location: str) -> PoseInstance:
    values = np.array(annotation.get("keypoints") or [0] * 3 * joint_count, np.float64)
    if values.size != 3 * joint_count:
        raise ValueError(f"it has {values.size} keypoint values, not 3 for each of {joint_count}")
    rows, box = values.reshape(joint_count, 3), np.array(annotation.get("bbox") or [], np.float64)
    is_annotated = rows[:, 2] > 0
    if not np.isin(rows[:, 2], (0, 1, 2)).all() or not np.isfinite(rows[is_annotated]).all():
        raise ValueError("a position is not a number, or a visibility is not 0, 1 or 2")
    if box.shape not in ((0,), (4,)) or not np.isfinite(box).all():
        raise ValueError("its bbox is not four numbers")
    corners = np.cumsum(box.reshape(-1, 2), axis=0)
    return PoseInstance(location, np.where(is_annotated[:, None], rows[:, :2], np.nan), corners)


def _add_instances(
    dataset: Dataset, role: str, image: Path, instances: Sequence[PoseInstance], file: Path
) -> list[tuple[Path, Box]]:
    """Add the image's instances to `dataset`, and return the path and box of each crop."""
    try:
        image_size, version = np.array(read_image_size(image)[::-1]), get_file_signature(image)
    except DECODING_ERRORS as error:
        dataset.problems.append(f"{image} cannot be read: {error}.")
        return []
    crops = []
    for index, (location, points, corners) in enumerate(instances, 1):
        annotated_points = points[np.isfinite(points[:, 0])]
        extreme_points = np.vstack([annotated_points, corners])
        max_side = np.ptp(extreme_points, axis=0).max() if len(extreme_points) else 0
        if not len(annotated_points) and max_side < MIN_UNLABELED_SIZE:
            continue
        margin = max(MARGIN_FRACTION * max_side, 8)
        start = np.clip(np.floor(extreme_points.min(0) - margin), 0, image_size).astype(int)
        stop = np.clip(np.ceil(extreme_points.max(0) + margin), 0, image_size).astype(int)
        if (stop <= start).any() or np.abs(extreme_points).max() > 3 * image_size.max():
            width, height = image_size
            dataset.problems.append(f"{location} lies outside {image} ({width}x{height}).")
            continue
        box = (*start.tolist(), *stop.tolist())
        key = compute_fingerprint(image, version, box)
        crops.append((get_cache_root() / "figures" / key[:2] / f"{key}.png", box))
        name = f"{image.relative_to(dataset.root).as_posix()}#{index}"
        example = Example(name, crops[-1][0], source_image=image)
        if len(annotated_points):
            joints = tuple(map(tuple, (points - start).tolist()))
            example = replace(example, mask=file, joints=joints)
        example_role = "unlabeled" if role == "train" and not example.mask else role
        getattr(dataset, example_role).append(example)
    return crops


def _write_crops(job: tuple[Path, list[tuple[Path, Box]]]) -> None:
    image = Image.fromarray(InMemoryImage.from_file(job[0], Resolution(None)).read_array())
    for path, box in job[1]:
        with write_atomically(path) as temporary_path:
            image.crop(box).save(temporary_path, compress_level=1)
