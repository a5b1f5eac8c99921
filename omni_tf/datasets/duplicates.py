"""Find duplicates of held-out images, including those that a labeling service has augmented.

An unaugmented duplicate is found by its thumbnail. Any other image is aligned to the most similar
originals, first as a thumbnail and then in more detail, and must have no local difference. That
last test distinguishes the frames of a fixed camera.
"""

import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from omni_tf.datasets.decoding.images import THUMBNAIL_SIDE
from omni_tf.datasets.samples import Sample

DAMPING = 1e-4

CHUNK_SIZE = 1024
MAX_RMS_DIFFERENCE = 2.0  # between the thumbnails of unaugmented duplicates, in grey levels
MEDIAN_DISTANCE_FRACTION, CONTRAST_FRACTION = 0.1, 0.25
MIN_CORRELATION, CANDIDATE_COUNT, VIDEO_CANDIDATE_COUNT = 0.75, 2, 12
# The alignment error is the RMS residual, relative to the RMS difference of adjacent pixels.
MAX_ALIGNMENT_ERROR, MAX_RETRY_ERROR, MEDIAN_ERROR_FRACTION = 0.3, 0.55, 0.7
COARSE_SIDE, FINE_SIDE = 48, 160
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
RESIDUAL_TOLERANCE, CONTRAST_TOLERANCE, RESAMPLED_TOLERANCE, CLIPPING_TOLERANCE = 4, 0.1, 0.25, 0.25


def build_affine(degrees: float = 0, zoom: float = 1) -> np.ndarray:
    """Return the 3x3 transform from a rotated and zoomed image to its source, both in [-1, 1]."""
    cos, sin = np.cos(np.radians(degrees)) / zoom, np.sin(np.radians(degrees)) / zoom
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)


# The four rotations by 90 degrees, each also mirrored.
ORIENTATIONS = np.array(
    [
        build_affine(degrees).round() * np.array([1, sign, 1], "f")
        for degrees in (0, 90, 180, 270)
        for sign in (1, -1)
    ]
)


def build_grid(side: int) -> np.ndarray:
    """Return the centers of a square's pixels, as three rows: y, x and ones."""
    coordinates = (np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1
    return np.stack(
        [coordinates.repeat(side), np.tile(coordinates, side), np.ones(side**2, np.float32)]
    )


def warp_affine(
    images: np.ndarray, transforms: np.ndarray, margin: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Sample `images` of shape (N, channels, side, side) bilinearly through N `transforms`.

    Return (N, channels, pixels), and which pixels are at least `margin` inside their image.
    """
    count, channels, side, _ = images.shape
    points = (transforms[:, :2] @ build_grid(side) + 1) * (side / 2) - 0.5
    inside = (np.abs(points - (side - 1) / 2) <= side / 2 - margin - 0.25).all(1)
    points = points.clip(0, side - 1)
    corners = np.minimum(np.floor(points), side - 2)
    dy, dx = (points - corners).transpose(1, 0, 2)[:, :, None]
    channel_offsets = side**2 * np.arange(count * channels).reshape(count, channels, 1)
    top_left = channel_offsets + (corners[:, :1] * side + corners[:, 1:]).astype(int)
    a, b, c, d = (images.take(top_left + offset) for offset in (0, 1, side, side + 1))
    upper, lower = a + dx * (b - a), c + dx * (d - c)
    return upper + dy * (lower - upper), inside


def align_images(
    greys: np.ndarray, sources: np.ndarray, transforms: np.ndarray, steps: int, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Align each of `sources` to its image in `greys` by Lucas-Kanade, starting at `transforms`.

    A tone curve is also fitted for each source channel, which absorbs changes of brightness,
    contrast and color. Return the refined transforms and each pixel's residual in grey levels,
    which is NaN outside either image and within `margin` of its border.
    """
    count, side, _ = greys.shape
    points, transforms = build_grid(side), transforms.astype(np.float32)
    gradients = np.stack(np.gradient(greys, axis=(1, 2)), 1).reshape(count, 2, 1, -1) * (side / 2)
    jacobian = (gradients * points).reshape(count, 6, -1)
    targets = greys.reshape(count, 1, -1)
    interior = (np.abs(points[:2]) <= 1 - 2 * margin / side).all(0)
    for step in range(steps + 1):
        values, inside = warp_affine(sources, transforms, margin)
        inside &= interior
        values -= values.mean(-1, keepdims=True)
        terms = [np.ones_like(targets), values, values**2, values**2 * values]
        basis = np.concatenate([jacobian, *terms] if step < steps else terms, 1) * inside[:, None]
        weights = _solve_least_squares(basis, targets)
        if step < steps:
            update = weights[:, 0, :6].reshape(count, 2, 3).clip(-0.1, 0.1)
            transforms += transforms[:, :, :2] @ update
    return transforms, np.where(inside, (targets - weights @ basis)[:, 0], np.nan)


def _solve_least_squares(basis: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return weights of shape (N, 1, terms). Damping regularizes uniform and grey images."""
    products = (basis @ basis.mT).astype(np.float64)
    diagonal = np.einsum("nii->ni", products)
    diagonal[:, :] = diagonal * (1 + DAMPING) + 1e-6
    return np.linalg.solve(products, basis @ targets.mT).mT.astype(np.float32)


PERTURBATIONS = (
    build_affine(),
    build_affine(10),
    build_affine(-10),
    build_affine(zoom=1.15),
    build_affine(zoom=0.9),
)

INITIAL_TRANSFORMS = np.array(
    [perturbation @ orientation for orientation in ORIENTATIONS for perturbation in PERTURBATIONS]
)


def stack_thumbnails(samples: Sequence[Sample]) -> np.ndarray:
    rows = (sample.cache_entry.thumbnail for sample in samples)
    return np.fromiter(rows, (np.float16, THUMBNAIL_SIDE**2), len(samples))


def get_source_key(name: str) -> str:
    """Return the key that Roboflow's augmentations of a photo, or its pose crops, share."""
    match = re.fullmatch(r"(data\d+/)?(?:.*/)?(.*\.rf\.).*", name)
    return (match[1] or "") + match[2] if match else re.sub(r"#\d+$", "", name)


def find_duplicates(samples: Sequence[Sample], originals: Sequence[Sample]) -> np.ndarray:
    """Return, for each of `samples`, the index of the original that it duplicates, or -1."""
    keys = [get_source_key(original.name) for original in originals]
    index_by_key = {key: n for n, key in enumerate(keys) if key != originals[n].name}
    matches = np.array([index_by_key.get(get_source_key(s.name), -1) for s in samples], int)
    if samples and originals:
        candidates, index = stack_thumbnails(samples), _DuplicateIndex(originals)
        matches = np.where(matches < 0, match_thumbnails(candidates, index.thumbnails), matches)
        for start in range(0, len(samples), CHUNK_SIZE):
            unmatched = start + np.flatnonzero(matches[start : start + CHUNK_SIZE] < 0)
            queries = [samples[int(n)] for n in unmatched]
            for position, original in index.find_matches(queries, candidates[unmatched]):
                matches[unmatched[position]] = original
    return matches


def match_thumbnails(candidates: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Return the index into `originals` of each thumbnail in `candidates`, or -1.

    This matches re-encoded, resized, mirrored and quarter-turned duplicates.
    """
    matches = np.full(len(candidates), -1)
    if not len(originals):
        return matches
    oriented = _warp_thumbnails(originals, ORIENTATIONS)
    contrast = CONTRAST_FRACTION * oriented.std((1, 2))  # keeps uniform images distinct
    tolerance = np.minimum(_compute_tolerance(originals), contrast).clip(1e-3)
    oriented = oriented.reshape(-1, THUMBNAIL_SIDE**2)
    # Centered, so that float32 resolves small differences.
    center = oriented.mean()
    targets = _downsample_thumbnails(oriented) - center
    targets = np.column_stack([targets, -(targets**2).sum(1) / 2])
    for start in range(0, len(candidates), CHUNK_SIZE):
        chunk = candidates[start : start + CHUNK_SIZE].astype(np.float32)
        queries = np.column_stack(
            [_downsample_thumbnails(chunk) - center, np.ones(len(chunk), np.float32)]
        )
        nearest = (queries @ targets.T).argmax(1)
        distances = np.sqrt(((chunk - oriented[nearest]) ** 2).mean(1))
        nearest //= len(ORIENTATIONS)
        matches[start : start + CHUNK_SIZE] = np.where(distances <= tolerance[nearest], nearest, -1)
    return matches


def _compute_tolerance(originals: np.ndarray) -> float:
    """Return the maximum RMS distance of a duplicate, which is lower for similar `originals`."""
    subset = originals[:: -(-len(originals) // 256)]
    distances = compute_rms_distances(subset, subset)[np.triu_indices(len(subset), 1)]
    median = np.median(distances) if len(distances) else subset.astype(np.float64).std()
    return min(float(MEDIAN_DISTANCE_FRACTION * median), MAX_RMS_DIFFERENCE)


def compute_rms_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.sqrt(np.maximum(squares, 0) / first.shape[1])


class _DuplicateIndex:
    """An index of held-out images for finding their cropped, rotated and recolored duplicates."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples, self.thumbnails = samples, stack_thumbnails(samples)
        self.images = _reshape_thumbnails(self.thumbnails)
        self.get_downsampled = lru_cache(CHUNK_SIZE)(
            lambda index: _downsample_image(samples[index])
        )
        self.descriptors = np.concatenate(
            [
                _compute_descriptors(_warp_thumbnails(self.thumbnails, transform[None])[:, 0])
                for transform in INITIAL_TRANSFORMS
            ]
        )

    @cached_property
    def max_error(self) -> float:
        """Return the maximum error for thumbnails, which is lower for similar originals."""
        if len(self.images) < 2:
            return MAX_ALIGNMENT_ERROR
        subset = self.images[:: -(-len(self.images) // 64)]
        shifted = np.roll(subset, len(subset) // 2, axis=0)[:, None]
        identities = np.tile(build_affine(), (len(subset), 1, 1))
        residuals = align_images(subset, shifted, identities, 3, 1)[1]
        median = float(np.median(_compute_alignment_error(residuals, subset)))
        return min(MAX_ALIGNMENT_ERROR, MEDIAN_ERROR_FRACTION * median)

    def find_matches(
        self, samples: Sequence[Sample], thumbnails: np.ndarray
    ) -> list[tuple[int, int]]:
        """Return the index of each duplicate in `samples`, with the index of its original."""
        descriptors, count = _compute_descriptors(thumbnails), len(self.images)
        similarity = np.full((len(samples), count), -1, np.float32)
        for references in np.split(self.descriptors, len(INITIAL_TRANSFORMS)):
            np.maximum(similarity, descriptors @ references.T, out=similarity)
        indices = np.flatnonzero(similarity.max(1) >= MIN_CORRELATION)
        if not len(indices):
            return []
        ranked = np.argsort(-similarity[indices], axis=1)[:, :VIDEO_CANDIDATE_COUNT]
        candidates = ranked[:, :CANDIDATE_COUNT]
        rows, columns = indices.repeat(candidates.shape[1]), candidates.ravel()
        by_transform = self.descriptors.reshape(len(INITIAL_TRANSFORMS), count, -1)[:, columns]
        correlations = np.einsum("spd,pd->sp", by_transform, descriptors[rows])
        initial = INITIAL_TRANSFORMS[correlations.argmax(0)]
        greys = _reshape_thumbnails(thumbnails[rows])
        transforms, residuals = align_images(greys, self.images[columns, None], initial, 3, 1)
        errors = _compute_alignment_error(residuals, greys).reshape(candidates.shape)

        matches = []
        for row in np.flatnonzero(errors.min(1) <= self.max_error):
            best = errors[row].argmin()
            order = list(dict.fromkeys([candidates[row, best], *ranked[row]]))
            transform = transforms[row * candidates.shape[1] + best]
            original = self._verify_match(samples[indices[row]], order, transform)
            matches += [] if original is None else [(int(indices[row]), original)]
        return matches

    def _verify_match(
        self, sample: Sample, order: Sequence[int], transform: np.ndarray
    ) -> int | None:
        """Return the index in `order` of the original that `sample` duplicates, or None.

        The later ones may be adjacent video frames, and are tried only if the first nearly matches.
        """
        grey = np.tensordot(LUMA_WEIGHTS, _downsample_image(sample), 1)
        for indices in filter(None, (order[:1], order[1:])):
            greys, sources = np.tile(grey, (len(indices), 1, 1)), map(self.get_downsampled, indices)
            images = np.array(list(sources))
            initial = np.tile(transform, (len(indices), 1, 1))
            transforms, residuals = align_images(greys, images, initial, 4, 2)
            errors = _compute_alignment_error(residuals, greys)
            best = int(errors.argmin())
            alignment = grey, images[best], transforms[best], residuals[best]
            index = int(indices[best])
            is_match = errors[best] <= MAX_ALIGNMENT_ERROR and not _has_local_difference(*alignment)
            is_match = is_match and (
                not _is_resampled(transforms[best]) or _has_matching_texture(grey, residuals[best])
            )
            if is_match and not _has_fine_difference(sample, self.samples[index], transforms[best]):
                return index
            if errors[best] > MAX_RETRY_ERROR:
                break
            transform = transforms[best]
        return None


def _is_resampled(transform: np.ndarray) -> bool:
    return bool(np.abs(transform - transform.round()).max() > 0.002)


def _has_matching_texture(grey: np.ndarray, residuals: np.ndarray) -> bool:
    """Return whether the texture matches in most blocks, since any two single blobs align."""

    def compute_block_rms(pixels: np.ndarray) -> np.ndarray:
        blocks = pixels.reshape(COARSE_SIDE // 6, 6, COARSE_SIDE // 6, 6)
        return np.sqrt((blocks**2).mean((1, 3)))

    gradient = compute_block_rms(np.hypot(*np.gradient(grey)))
    is_matching = (gradient > 0.2) & (compute_block_rms(residuals) < 0.7 * gradient)
    return is_matching[1:-1, 1:-1].mean() >= 0.5


def _has_fine_difference(sample: Sample, original: Sample, transform: np.ndarray) -> bool:
    """Return whether the images differ at up to FINE_SIDE pixels, as by one small defect."""
    side = min(FINE_SIDE, *sample.working_size, *original.working_size, min(sample.size) // 2)
    if side <= COARSE_SIDE or sample.size != original.size:  # a camera's frames share a size
        return False
    grey = np.tensordot(LUMA_WEIGHTS, _downsample_image(sample, side), 1)
    source = _downsample_image(original, side)
    transforms, residuals = align_images(grey[None], source[None], transform[None], 2, side // 24)
    return _has_local_difference(grey, source, transforms[0], residuals[0], tolerance_scale=2)


def _has_local_difference(
    grey: np.ndarray,
    source: np.ndarray,
    transform: np.ndarray,
    residuals: np.ndarray,
    tolerance_scale: float = 1,
) -> bool:
    """Return whether a pixel differs by more than compression, resampling and clipping explain."""
    windows = sliding_window_view(np.pad(grey, 2, "edge"), (5, 5))
    contrast = np.ptp(windows, axis=(2, 3)).ravel()
    brightest = warp_affine(source.max(0)[None, None], transform[None])[0].ravel()
    contrast_tolerance = RESAMPLED_TOLERANCE if _is_resampled(transform) else CONTRAST_TOLERANCE
    tolerance = RESIDUAL_TOLERANCE + contrast_tolerance * contrast
    tolerance = tolerance_scale * tolerance + CLIPPING_TOLERANCE * (brightest - 200).clip(0)
    return bool((np.abs(residuals) > tolerance).any())


def _compute_alignment_error(residuals: np.ndarray, greys: np.ndarray) -> np.ndarray:
    """Return each image's alignment error, or infinity if less than half overlaps its source."""
    counts = np.isfinite(residuals).sum(1)
    squared_error = np.nansum(residuals**2, 1) / np.maximum(counts, 1)
    gradient = sum((np.diff(greys, axis=n)[:, 2:-2, 2:-2] ** 2).mean((1, 2)) for n in (1, 2))
    is_valid = (counts >= residuals.shape[1] / 2) & (gradient > 1e-3)
    return np.where(is_valid, np.sqrt(squared_error / np.maximum(gradient, 1e-3)), np.inf)


def _downsample_image(sample: Sample, side: int = COARSE_SIDE) -> np.ndarray:
    """Return the image in the shape (3, side, side), blurred against aliasing."""
    image = Image.fromarray(sample.read_pixels()).resize((2 * side, 2 * side), Image.Resampling.BOX)
    image = image.filter(ImageFilter.GaussianBlur(1.5)).reduce(2)
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1))


def _reshape_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails.astype(np.float32).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def _warp_thumbnails(thumbnails: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Warp each thumbnail by each transform, to the shape (thumbnail, transform, pixel)."""
    matrices = np.hstack([_build_sampling_matrix(transform.tobytes()) for transform in transforms])
    return (thumbnails.astype(np.float32) @ matrices).reshape(len(thumbnails), len(transforms), -1)


@cache
def _build_sampling_matrix(transform_bytes: bytes) -> np.ndarray:
    basis = _reshape_thumbnails(np.eye(THUMBNAIL_SIDE**2))[None]
    return warp_affine(basis, np.frombuffer(transform_bytes, np.float32).reshape(1, 3, 3))[0][0]


def _downsample_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    images = _reshape_thumbnails(thumbnails)
    rows = images[:, ::2] + images[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2]).reshape(-1, THUMBNAIL_SIDE**2 // 4) / 4


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors of the central discs, whose dot products are correlations."""
    # Rotation crops the corners.
    is_central = (build_grid(THUMBNAIL_SIDE // 2)[:2] ** 2).sum(0) < 0.8
    disc = _downsample_thumbnails(thumbnails)[:, is_central]
    disc -= disc.mean(1, keepdims=True)
    return disc / (np.linalg.norm(disc, axis=1, keepdims=True) + 1e-6)
