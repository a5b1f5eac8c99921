"""Augmentation inside the compiled step: windows, color, blur and mixing.

All random parameters are drawn on the host and passed in the batch.
"""

from typing import NamedTuple

from keras import ops

from omni_tf.runtime.backend import Tensor
from omni_tf.runtime.distributed import shift_global_batch

SubBatch = dict[str, Tensor]


class Window(NamedTuple):
    """The source coordinates of each output pixel. Pixel centers are at integers."""

    rows: Tensor  # (N, H')
    columns: Tensor  # (N, W')
    angles: Tensor | None = None  # (N,): a rotation about the center of the window, in radians

    @classmethod
    def build_identity(cls, count: int, height: int, width: int) -> "Window":
        """Return the window that leaves `count` images of `height` x `width` unchanged."""
        lines = (ops.arange(side, dtype="float32")[None] for side in (height, width))
        return cls(*(ops.tile(line, (count, 1)) for line in lines))

    @property
    def is_flipped(self) -> Tensor:
        return self.columns[:, 0] > self.columns[:, -1]

    def compute_grid(self) -> tuple[Tensor, Tensor]:
        """Return the source's y and x, which broadcast to (N, H', W')."""
        y, x = self.rows[:, :, None], self.columns[:, None, :]
        return (y, x) if self.angles is None else self._rotate_points(y, x, self.angles)

    def compute_distances(self, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets of all rows and columns from the source points `y`, `x` (N, J).

        They are in output pixels, with shapes (N, H', J) and (N, W', J).
        """
        y, x = y[:, None], x[:, None]
        if self.angles is not None:
            y, x = self._rotate_points(y, x, -self.angles)
        rows, columns = self.rows[:, :, None], self.columns[:, :, None]
        step = (rows[:, -1:] - rows[:, :1]) / (rows.shape[1] - 1)
        return (rows - y) / step, (columns - x) / step

    def _rotate_points(self, y: Tensor, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        center_y, center_x = (ops.mean(line, axis=1)[:, None, None] for line in self[:2])
        cos, sin = ops.cos(angles)[:, None, None], ops.sin(angles)[:, None, None]
        y, x = y - center_y, x - center_x
        return center_y + cos * y - sin * x, center_x + sin * y + cos * x


def sample_bilinear(images: Tensor, window: Window) -> Tensor:
    """Sample `images` (N, H, W, C) at `window`, replicating the edge pixels."""
    if window.angles is None:
        images = ops.swapaxes(_interpolate_rows(ops.swapaxes(images, 1, 2), window.columns), 1, 2)
        return _interpolate_rows(images, window.rows)
    y, x = window.compute_grid()
    top, left = ops.floor(y), ops.floor(x)
    lines = []
    for row in top, top + 1:
        first, second = _gather_pixels(images, row, left), _gather_pixels(images, row, left + 1)
        lines.append(first + (x - left)[..., None] * (second - first))
    return lines[0] + (y - top)[..., None] * (lines[1] - lines[0])


def warp_images(images: Tensor, window: Window | None) -> Tensor:
    """Sample `images` at `window`, with zeros outside the source."""
    if window is None:
        return images
    return ops.where(_is_inside(images, window), sample_bilinear(images, window), 0.0)


def warp_labels(labels: Tensor, window: Window | None, void: int) -> Tensor:
    """Sample `labels` (N, H, W, C) at `window` by nearest neighbor; `void` outside the source."""
    if window is None:
        return labels
    if window.angles is None:
        warped = ops.swapaxes(_gather_rows(labels, ops.floor(window.rows + 0.5)), 1, 2)
        warped = ops.swapaxes(_gather_rows(warped, ops.floor(window.columns + 0.5)), 1, 2)
    else:
        warped = _gather_pixels(labels, *(ops.floor(axis + 0.5) for axis in window.compute_grid()))
    return ops.where(_is_inside(labels, window), warped, void)


def warp_tokens(features: Tensor, window: Window | None) -> Tensor:
    """Return the source token nearest to the center of each output patch.

    `window` must have the size of the images that `features` encode.
    """
    if window is None:
        return features
    patch_size = window.rows.shape[1] // features.shape[1]
    centers = Window(*(line[:, patch_size // 2 :: patch_size] for line in window[:2]))
    y, x = (ops.floor(axis / patch_size) for axis in centers.compute_grid())
    return _gather_pixels(features, y, x)


def flip_where(flips: Tensor, images: Tensor) -> Tensor:
    return ops.where(flips[:, None, None, None], ops.flip(images, axis=2), images)


def _is_inside(source: Tensor, window: Window) -> Tensor:
    (y, x), (_, height, width, _) = window.compute_grid(), source.shape
    return (((y >= -0.5) & (y < height - 0.5)) & ((x >= -0.5) & (x < width - 0.5)))[..., None]


def _interpolate_rows(images: Tensor, rows: Tensor) -> Tensor:
    upper_rows = ops.floor(rows)
    first, second = _gather_rows(images, upper_rows), _gather_rows(images, upper_rows + 1)
    return first + (rows - upper_rows)[:, :, None, None] * (second - first)


def _gather_rows(images: Tensor, rows: Tensor) -> Tensor:
    # One gather of whole rows over the flattened batch is far cheaper than take_along_axis.
    count, height, *rest = images.shape
    rows = ops.cast(ops.clip(rows, 0, height - 1), "int32")
    rows += height * ops.arange(count, dtype="int32")[:, None]
    return ops.take(ops.reshape(images, (count * height, *rest)), rows, axis=0)


def _gather_pixels(images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    count, height, width, channels = images.shape
    y, x = (ops.cast(ops.clip(p, 0, side - 1), "int32") for p, side in ((y, height), (x, width)))
    indices = (ops.arange(count, dtype="int32")[:, None, None] * height + y) * width + x
    return ops.take(ops.reshape(images, (-1, channels)), indices, axis=0)


def apply_color_jitter(images: Tensor, factors: Tensor) -> Tensor:
    """Scale saturation, contrast, brightness and sharpness, in that order.

    `images` is (N, H, W, 3) in 0..255 and `factors` is (N, 4), where 1 changes nothing.
    """
    images = ops.cast(images, "float32")
    per_image_factors = (factor[:, None, None, None] for factor in ops.unstack(factors, axis=1))
    saturation, contrast, brightness, sharpness = per_image_factors
    images = _blend_images(_to_grey(images), images, saturation)
    mean_grey = _round_half_up(ops.mean(_to_grey(images), (1, 2), keepdims=True))
    images = _blend_images(mean_grey, images, contrast)
    images = _blend_images(0.0, images, brightness)
    return _blend_images(_smooth_images(images), images, sharpness)


def _blend_images(neutral: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    # Pillow rounds to integers after each stage; otherwise the deviation from it accumulates.
    return _round_half_up(ops.clip(neutral + factor * (images - neutral), 0, 255))


def _round_half_up(values: Tensor) -> Tensor:
    return ops.floor(values + 0.5)


def _to_grey(images: Tensor) -> Tensor:
    red, green, blue = ops.split(images, 3, axis=-1)
    return _round_half_up(0.299 * red + 0.587 * green + 0.114 * blue)


def _smooth_images(images: Tensor) -> Tensor:
    """Apply a 3x3 mean filter with center weight 5, leaving the border unchanged."""
    rows = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    box = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    inner = images[:, 1:-1, 1:-1]
    delta = _round_half_up((box + 4 * inner) / 13) - inner
    return images + ops.pad(delta, [(0, 0), (1, 1), (1, 1), (0, 0)])


def apply_gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur (N, H, W, C) with a sigma for each image, as two products with banded matrices."""
    _, height, width, _ = images.shape
    images = ops.einsum("nih,nhwc->niwc", _build_gaussian_matrix(height, sigmas), images)
    return ops.einsum("njw,niwc->nijc", _build_gaussian_matrix(width, sigmas), images)


def _build_gaussian_matrix(length: int, sigmas: Tensor) -> Tensor:
    positions = ops.arange(length, dtype="float32")
    distances = (positions[:, None] - positions) / sigmas[:, None, None]
    return ops.softmax(-0.5 * ops.square(distances))


def build_cow_mask(noise: Tensor, sigmas: Tensor) -> Tensor:
    """Return CowMask masks: `noise` (N, H, W), blurred by `sigmas` and thresholded at its mean."""
    smooth = apply_gaussian_blur(ops.cast(noise, "float32")[..., None] - 127.5, sigmas)[..., 0]
    return smooth > ops.mean(smooth, axis=(1, 2), keepdims=True)


def build_box_mask(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return CutMix's mask, which is true inside each (top, left, bottom, right)."""
    top, left, bottom, right = (side[:, None, None] for side in ops.unstack(boxes, axis=1))
    rows = ops.arange(height, dtype="int32")[:, None]
    columns = ops.arange(width, dtype="int32")
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))


def mix_images(mask: Tensor, values: Tensor) -> Tensor:
    """Return `values` (N, H, W, C) with the pixels of the preceding image where `mask` is true."""
    return ops.where(mask[..., None], shift_global_batch(values), values)


def get_window(sub_batch: SubBatch) -> Window | None:
    """Return the window of `sub_batch`, or None if it is not warped, as for feature crops."""
    if "rows" not in sub_batch:
        return None
    return Window(sub_batch["rows"], sub_batch["columns"], sub_batch.get("angles"))


def get_patch_size(sub_batch: SubBatch) -> int:
    """Return the pixels per token along each axis, for a sub-batch that has features."""
    return sub_batch["images"].shape[1] // sub_batch["features"].shape[1]


def build_weak_view(sub_batch: SubBatch) -> Tensor:
    """Return the images in the geometry of `augment_images`, with their colors unchanged."""
    return warp_images(ops.cast(sub_batch["images"], "float32"), get_window(sub_batch))


def augment_images(sub_batch: SubBatch) -> Tensor:
    """Return the images with the color, warp and blur parameters of `sub_batch` applied."""
    images = ops.cast(sub_batch["images"], "float32")
    images = apply_color_jitter(images, sub_batch["jitter"]) if "jitter" in sub_batch else images
    images = ops.minimum(images * sub_batch["gains"], 255.0) if "gains" in sub_batch else images
    images = warp_images(images, get_window(sub_batch))
    return apply_gaussian_blur(images, sub_batch["blur"]) if "blur" in sub_batch else images


def build_mixing_mask(sub_batch: SubBatch) -> Tensor | None:
    """Return the mask for `mix_images`, or None if `sub_batch` has no mixing parameters."""
    if "boxes" in sub_batch:
        mask = build_box_mask(sub_batch["boxes"], *sub_batch["images"].shape[1:3])
    elif "noise" in sub_batch:
        mask = build_cow_mask(sub_batch["noise"], sub_batch["sigmas"])
    else:
        return None
    if "features" in sub_batch:  # the mask must be constant within each patch
        patch_size = get_patch_size(sub_batch)
        mask = mask[:, patch_size // 2 :: patch_size, patch_size // 2 :: patch_size]
        mask = ops.repeat(ops.repeat(mask, patch_size, axis=1), patch_size, axis=2)
    return mask
