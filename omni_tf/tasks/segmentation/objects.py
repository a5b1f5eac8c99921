"""Counting the objects in a mask, and removing small ones.

An object is an 8-connected component of one class.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from omni_tf.datasets.classes import VOID, ClassTable
from omni_tf.datasets.decoding.masks import count_pairs, resize_nearest
from omni_tf.datasets.samples import Prediction
from omni_tf.tasks.segmentation.scores import compute_overlaps
from omni_tf.tasks.task import MIN_COMPARISON_IMAGES, compute_image_scores

CANDIDATE_MIN_AREAS = (0, 10, 30, 100, 300, 1000, 3000)
MIN_GAIN = 0.002  # the mIoU gain required to enable the removal of small objects


def _iter_components(
    labels: np.ndarray, classes: ClassTable
) -> Iterator[tuple[int, np.ndarray, int]]:
    """Yield (class, component map numbered from 1, object count) for each foreground class."""
    from scipy import ndimage

    for label in range(len(classes)):
        is_background = classes.has_background and label == classes.background
        if not is_background and (pixels := labels == label).any():
            component_map, count = ndimage.label(pixels, np.ones((3, 3)))
            yield label, component_map, count


def measure_objects(labels: np.ndarray, classes: ClassTable) -> dict[str, list[int]]:
    """Return [pixel count, object count] for each foreground class in `labels`."""
    return {
        classes.names[label]: [int(np.count_nonzero(component_map)), count]
        for label, component_map, count in _iter_components(labels, classes)
    }


def remove_small_objects(
    labels: np.ndarray, classes: ClassTable, min_areas: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yield `labels` for each of `min_areas`, with smaller objects filled from their neighbors."""
    empty, id_offset = np.empty(0, int), 0
    pixel_indices, object_ids, areas = [empty], [empty], [empty]
    for _, component_map, count in _iter_components(labels, classes) if max(min_areas) > 1 else ():
        foreground = np.flatnonzero(component_map)
        values = component_map.ravel()[foreground]
        sizes = np.bincount(values)[values]
        is_small = sizes < max(min_areas)
        pixel_indices.append(foreground[is_small])
        object_ids.append(values[is_small] + id_offset)
        areas.append(sizes[is_small])
        id_offset += count
    all_indices, all_ids, all_areas = map(np.concatenate, (pixel_indices, object_ids, areas))
    for min_area in min_areas:
        selected = np.flatnonzero(all_areas < min_area)
        if len(selected):
            yield _fill_from_neighbors(labels, all_indices[selected], all_ids[selected], classes)
        else:
            yield labels


def _fill_from_neighbors(
    labels: np.ndarray, pixel_indices: np.ndarray, object_ids: np.ndarray, classes: ClassTable
) -> np.ndarray:
    """Return `labels` with each listed object set to the majority class of its neighbors."""
    rows, columns = np.unravel_index(pixel_indices, labels.shape)
    object_indices, no_class = np.unique(object_ids, return_inverse=True)[1], len(classes)
    # Void, the image border and the listed objects themselves do not vote.
    neighbors = np.pad(np.minimum(labels, no_class), 1, constant_values=no_class)
    neighbors[rows + 1, columns + 1] = no_class
    votes = np.zeros((object_indices.max() + 1, no_class + 1), np.int32)
    for dy, dx in (0, 1), (2, 1), (1, 0), (1, 2):
        np.add.at(votes, (object_indices, neighbors[rows + dy, columns + dx]), 1)
    fallback = classes.background if classes.has_background else labels[rows, columns]
    filled, votes = labels.copy(), votes[:, :no_class]
    has_votes, majority = votes.max(1)[object_indices] > 0, votes.argmax(1)[object_indices]
    filled[rows, columns] = np.where(has_votes, majority, fallback)
    return filled


def postprocess_prediction(
    prediction: Prediction, classes: ClassTable, min_area: int
) -> Prediction:
    """Set nodata pixels to void and remove objects under `min_area`, at confidence 0."""
    labels, nodata_mask = prediction.labels, prediction.sample.nodata_mask
    if nodata_mask is not None:
        is_nodata = resize_nearest(nodata_mask, prediction.sample.size)
        labels = np.where(is_nodata, np.uint8(VOID), labels)
    (labels,) = remove_small_objects(labels, classes, [min_area])
    if prediction.confidence is not None and labels is not prediction.labels:
        prediction.confidence[labels != prediction.labels] = 0
    annotation, ground_truth = prediction.sample.ground_truth, prediction.ground_truth
    if annotation and ground_truth is not None:
        ground_truth = annotation.resolve_sets(ground_truth, labels)
    return prediction._replace(labels=labels, ground_truth=ground_truth)


def evaluate_min_areas(predictions: Iterable[Prediction], classes: ClassTable) -> np.ndarray:
    """Return the intersections and unions by image, candidate area and class."""
    overlap_counts = []
    for _, labels, ground_truth, *_ in predictions:
        assert ground_truth is not None
        masks = remove_small_objects(labels, classes, CANDIDATE_MIN_AREAS)
        pair_counts = (count_pairs(ground_truth, mask)[: len(classes)] for mask in masks)
        overlap_counts.append([compute_overlaps(pairs) for pairs in pair_counts])
    return np.array(overlap_counts)


def select_min_area(overlap_counts: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the best minimum area and its counts. It must improve more images than it degrades."""
    totals = overlap_counts.sum(0)
    gains = compute_image_scores(totals) - compute_image_scores(totals[:1])
    by_image = np.stack([compute_image_scores(counts) for counts in overlap_counts])
    net_improved = np.nansum(np.sign(by_image - by_image[:, :1]), 0)
    has_enough_images = len(overlap_counts) >= MIN_COMPARISON_IMAGES
    is_eligible = (gains >= MIN_GAIN) & (net_improved > 0) & has_enough_images
    best = int(np.argmax(np.where(is_eligible, gains, 0)))
    return CANDIDATE_MIN_AREAS[best], totals[best]
