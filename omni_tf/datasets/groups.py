"""Find related images: augmentations and tiles of one photo, and frames of one video.

Related images are nearly identical or share lighting and texture, so a model that trained on one
scores too high on the others.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from omni_tf.datasets.decoding.images import THUMBNAIL_SIDE
from omni_tf.datasets.duplicates import (
    CHUNK_SIZE,
    compute_rms_distances,
    get_source_key,
    stack_thumbnails,
)
from omni_tf.datasets.samples import Sample

MAX_GROUP_FRACTION = 0.4  # of all samples; a larger group is cut into segments
# Correlations between the edges in two thumbnails. Unrelated photos of single leaves reach 0.8.
MIN_SIMILARITY, MIN_ADJACENT_SIMILARITY = 0.9, 0.5
# Two images count as frames of one video only if they correlate more than this percentage of the
# (labeled, held-out) pairs does. That adapts both thresholds to data sets of similar images.
BASELINE_PERCENTILE, MAX_BASELINE_IMAGES = 99, 512
SEPARATOR = "[-_. ]"
TILE_PATTERN = re.compile(
    rf"(.+?){SEPARATOR}+(?:tile|patch|crop|aug|row|[rxy]){SEPARATOR}?\d+[^/]*", re.IGNORECASE
)
GRID_PATTERN = re.compile(rf"(.+){SEPARATOR}(\d+){SEPARATOR}(\d+)\.\w+")
# Captures a name up to the end of its first number.
SERIES_PATTERN = re.compile(rf"((?:.*/)?[^/\d]*\d[^-_./ ]*)(?:{SEPARATOR}[^/]*)?")

Group = list[int]  # indices into a list of samples
Link = tuple[int, int]  # the indices of two related samples


def group_related_samples(samples: Sequence[Sample]) -> list[Group]:
    """Return the groups of samples that share a photo, a scene or a numbered series."""
    names = [sample.name for sample in samples]
    series = (match[1] if (match := SERIES_PATTERN.fullmatch(name)) else name for name in names)
    links = [
        *_link_equal_keys(get_photo_keys(names)),
        *_link_equal_keys(series),
        *_link_similar_samples(samples),
    ]
    return _find_components(len(samples), links)


def find_independent_units(samples: Sequence[Sample]) -> list[Group]:
    """Return the groups, with any above MAX_GROUP_FRACTION cut into contiguous segments."""
    size = max(-(-len(samples) // 10), min(10, -(-len(samples) // 4)))
    units = []
    for group in group_related_samples(samples):
        if len(group) <= max(size, MAX_GROUP_FRACTION * len(samples)):
            units.append(group)
            continue
        order, segment = sort_from_end(samples, group), []
        for photo in group_by_key(order, get_photo_keys([samples[n].name for n in order])):
            segment += photo
            if len(segment) >= size:
                units.append(segment)
                segment = []
        units += [segment] if segment else []
    return units


def find_related_samples(
    unlabeled: Sequence[Sample], held_out: Sequence[Sample], labeled: Sequence[Sample]
) -> np.ndarray:
    """Return whether each unlabeled image shares a photo or video with a held-out image.

    A group that also has `labeled` images spans both splits, as a single video does. Only its
    images that lie between two held-out images, or closely resemble one, count as related.
    """
    is_related = np.zeros(len(unlabeled), bool)
    if not unlabeled or not held_out:
        return is_related
    samples = [*unlabeled, *held_out, *labeled]
    first_held_out, first_labeled = len(unlabeled), len(unlabeled) + len(held_out)
    edges = _compute_edge_features(samples)
    held_out_edges = edges[first_held_out:first_labeled]
    baseline = _compute_baseline_correlation(edges[first_labeled:], held_out_edges)
    similar_threshold = max(MIN_SIMILARITY, baseline)
    adjacent_threshold = max(MIN_ADJACENT_SIMILARITY, baseline)
    # Indexed by the number of held-out images among an image's two nearest annotated neighbors.
    thresholds = np.array([similar_threshold, adjacent_threshold, -np.inf])

    # Unlabeled and labeled images are in different directories, so full paths are not compared.
    paths = [PurePosixPath(sample.name) for sample in samples]
    file_names = [path.name for path in paths]
    sort_keys = [_pad_numbers(path.stem) for path in paths]
    video_keys = [(path.parent.name, key) for path, key in zip(paths, sort_keys, strict=True)]
    video_links = [
        *_link_adjacent_frames(edges, sort_keys, adjacent_threshold),
        *_link_adjacent_frames(edges, video_keys, adjacent_threshold),
        *_link_nearest_held_out(edges[:first_held_out], held_out_edges, similar_threshold),
    ]
    for links in _link_tiles(file_names), _link_series(file_names), video_links:
        for group in _find_components(len(samples), links):
            order = np.array(sorted(group, key=sort_keys.__getitem__))
            is_unlabeled = order < first_held_out
            is_held_out = ~is_unlabeled & (order < first_labeled)
            if is_unlabeled.any() and is_held_out.any():
                related = _select_related(edges, order, is_unlabeled, is_held_out, thresholds)
                is_related[related] = True
    return is_related


def _select_related(
    edges: np.ndarray,
    order: np.ndarray,
    is_unlabeled: np.ndarray,
    is_held_out: np.ndarray,
    thresholds: np.ndarray,
) -> np.ndarray:
    """Return the unlabeled indices in `order`, one sorted group, that leak a held-out image."""
    members = order[is_unlabeled]
    if (is_unlabeled | is_held_out).all():
        return members
    is_neighbor_held_out = np.pad(is_held_out[~is_unlabeled], 1).astype(int)
    previous = np.cumsum(~is_unlabeled)[is_unlabeled]
    neighbor_counts = is_neighbor_held_out[previous] + is_neighbor_held_out[previous + 1]
    held_out_edges = edges[order[is_held_out]]
    chunks = np.split(members, range(CHUNK_SIZE, len(members), CHUNK_SIZE))
    similarity = np.concatenate([(edges[chunk] @ held_out_edges.T).max(1) for chunk in chunks])
    return members[similarity > thresholds[neighbor_counts]]


def _link_nearest_held_out(
    unlabeled_edges: np.ndarray, held_out_edges: np.ndarray, threshold: float
) -> Iterator[Link]:
    """Link each unlabeled image to the most similar held-out image, above `threshold`.

    The indices of the held-out images follow those of the unlabeled ones.
    """
    for start in range(0, len(unlabeled_edges), CHUNK_SIZE):
        correlations = unlabeled_edges[start : start + CHUNK_SIZE] @ held_out_edges.T
        rows = np.flatnonzero(correlations.max(1) > threshold)
        nearest = len(unlabeled_edges) + correlations[rows].argmax(1)
        yield from zip(start + rows, nearest, strict=True)


def _compute_baseline_correlation(labeled_edges: np.ndarray, held_out_edges: np.ndarray) -> float:
    first, second = (
        edges[:: len(edges) // MAX_BASELINE_IMAGES + 1] for edges in (labeled_edges, held_out_edges)
    )
    return float(np.percentile(first @ second.T, BASELINE_PERCENTILE)) if len(first) else 0.0


def _link_tiles(file_names: Sequence[str]) -> Iterator[Link]:
    """Link the tiles of each photo to each other, and to the untiled photo."""
    pairs = list(zip(file_names, get_photo_keys(file_names), strict=True))
    keys = [
        PurePosixPath(name).stem if source_key == name else source_key for name, source_key in pairs
    ]
    tiled = {source_key for name, source_key in pairs if source_key != name}
    return _link_equal_keys(key if key in tiled else index for index, key in enumerate(keys))


def _link_series(file_names: Sequence[str]) -> Iterator[Link]:
    """Link names such as video3_001 and video3_002. Two files named 7.png are not a series."""
    stems = [PurePosixPath(name).stem for name in file_names]
    prefixes = [match[1] if (match := SERIES_PATTERN.fullmatch(stem)) else stem for stem in stems]
    return _link_equal_keys(
        index if prefix == stem else prefix
        for index, (prefix, stem) in enumerate(zip(prefixes, stems, strict=True))
    )


def _link_adjacent_frames(
    edges: np.ndarray, sort_keys: Sequence[Any], threshold: float
) -> Iterator[Link]:
    order = np.array(sorted(range(len(edges)), key=sort_keys.__getitem__))
    for start in range(0, len(order), CHUNK_SIZE):
        chunk = order[start : start + CHUNK_SIZE + 1]
        is_linked = (edges[chunk[1:]] * edges[chunk[:-1]]).sum(1) > threshold
        yield from zip(chunk[:-1][is_linked], chunk[1:][is_linked], strict=True)


def get_photo_keys(names: Sequence[str]) -> list[str]:
    """Return a key for each name that the augmentations, crops and tiles of a photo share."""
    cells = [GRID_PATTERN.fullmatch(name) for name in names]
    grids = {cell[1] for cell in cells if cell and int(cell[2]) == int(cell[3]) == 0}

    def get_key(name: str, cell: re.Match[str] | None) -> str:
        if cell and cell[1] in grids:
            return cell[1]
        return tile[1] if (tile := TILE_PATTERN.fullmatch(name)) else get_source_key(name)

    return list(map(get_key, names, cells))


def group_by_key(indices: Sequence[int], keys: Iterable[Hashable]) -> list[Group]:
    """Return `indices` grouped by equal `keys`, in the order of first occurrence."""
    groups = defaultdict(list)
    for index, key in zip(indices, keys, strict=True):
        groups[key].append(index)
    return list(groups.values())


def _link_equal_keys(keys: Iterable[Hashable]) -> Iterator[Link]:
    first_indices: dict[Hashable, int] = {}
    return ((first_indices.setdefault(key, n), n) for n, key in enumerate(keys))


def _link_similar_samples(samples: Sequence[Sample]) -> Iterator[Link]:
    """Link samples with correlated edges. Neighbors by name have a lower threshold."""
    order = np.array(_sort_by_name(samples, range(len(samples))))
    edges = _compute_edge_features([samples[index] for index in order])
    for index in np.flatnonzero((edges[1:] * edges[:-1]).sum(1) >= MIN_ADJACENT_SIMILARITY):
        yield order[index], order[index + 1]
    for start in range(0, len(order), CHUNK_SIZE):
        end = start + CHUNK_SIZE
        is_similar = edges[start:end] @ edges[:end].T >= MIN_SIMILARITY
        for row in np.flatnonzero(is_similar.sum(1) > 1):
            neighbors = np.flatnonzero(is_similar[row])
            for index in neighbors[:: len(neighbors) // 16 + 1]:
                yield order[start + row], order[index]


def _compute_edge_features(samples: Sequence[Sample]) -> np.ndarray:
    """Return the Laplacian of each thumbnail as a unit vector."""
    thumbnails = stack_thumbnails(samples).astype(np.float32)
    images = thumbnails.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    edges = np.diff(images, 2, 1)[:, :, 1:-1] + np.diff(images, 2, 2)[:, 1:-1]
    edges = edges.reshape(len(samples), -1)
    return edges / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-6)


def _sort_by_name(samples: Sequence[Sample], indices: Iterable[int]) -> Group:
    """Return `indices` in the natural order of their names: frame9 before frame10."""
    return sorted(indices, key=lambda n: _pad_numbers(samples[n].name))


def _pad_numbers(name: str) -> str:
    """Return a natural sort key. natsort would put a1.png before a.png, and so change splits."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def sort_from_end(samples: Sequence[Sample], group: Group) -> Group:
    """Sort `group` by descending name, or by distance from its outlier if names are arbitrary."""
    group = _sort_by_name(samples, group)[::-1]
    name_patterns = {re.sub(r"\d+", "", get_source_key(samples[n].name)) for n in group}
    if 2 * len(name_patterns) <= len(group) + 1:
        return group
    vectors = stack_thumbnails([samples[n] for n in group]).astype(np.float32)
    outlier = compute_rms_distances(vectors, vectors.mean(0)[None]).argmax()
    distances = compute_rms_distances(vectors, vectors[outlier, None])[:, 0]
    return [group[n] for n in np.argsort(distances, kind="stable")]


def _find_components(node_count: int, links: Iterable[Link]) -> list[Group]:
    """Return the connected components, ordered by their lowest index."""
    # Imported here, since it is slow to import and most commands do not need it.
    from scipy.sparse import coo_array, csgraph

    sources, targets = np.array(list(links), np.intp).reshape(-1, 2).T
    graph = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    labels = csgraph.connected_components(graph, directed=False)[1]
    return group_by_key(range(node_count), labels.tolist())
