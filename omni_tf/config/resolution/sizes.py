"""The working resolution, crop and batch sizes, derived from the images and the device."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omni_tf.config import Size, TrainingOptions, parse_size
from omni_tf.config.recipes import (
    FINE_TUNING,
    FROZEN,
    HEAD_RECIPES,
    TASK_DEFAULTS,
    Recipe,
    get_recipe,
)
from omni_tf.config.settings import (
    BACKBONES,
    BASIC_PLAN,
    FAST,
    FULL_PLAN,
    LIGHT_PLAN,
    LIGHT_SCENE_PLAN,
    MIN_SCENE_CLASSES,
    PLANS,
    SIZE_MULTIPLE,
    Levels,
    Settings,
    Views,
    compute_input_size,
)
from omni_tf.runtime.backend import Device
from omni_tf.runtime.messages import UserError

WORKING_PIXELS = 512 * 256
# An encoder outputs one token per patch, so upscaled images give it more spatial detail.
MAX_UPSCALE = 3
# In pixels at the working resolution. Regions thinner than MIN_CLASS_WIDTH become disconnected.
MIN_CLASS_WIDTH, TARGET_CLASS_WIDTH = 1.5, 2.0
TILING_THRESHOLD = 2  # times the default pixel count; below it, tiles would mostly overlap

FULL_WIDTH = 64
FORWARD_FLOP_PER_PIXEL = 204e9 / (512 * 256)  # of the U-Net at full width
CPU_FLOP_BUDGET = 100e9 * 4 * 3600  # for the teacher: four hours on a laptop
UNET_ACTIVATIONS = 32  # values retained during a step, per input pixel and unit of width
# Per pixel and class: logits, probabilities, targets and gradient, in float32.
CLASS_BYTES = 16
INFERENCE_MEMORY_FRACTION = 1 / 4  # of a step's activations, since none is kept for a gradient
# Over all views of one call. Larger calls are no faster, and tensors are limited to 2**31 values.
MAX_GPU_PIXELS, MAX_CPU_PIXELS = 64 * 512 * 256, 2 * 512 * 256


def resolve_recipe_name(options: TrainingOptions, teacher: Settings | None = None) -> str:
    """Return the recipe that `options` select. A student defaults to that of `teacher`."""
    if options.frozen:
        return FROZEN
    if teacher and teacher.recipe == FAST and not options.recipe and options.selects_non_pyramid:
        return "default"
    if teacher and teacher.recipe in HEAD_RECIPES and not options.recipe:
        if options.selects_non_transformer:
            return "default"
        return teacher.recipe if options.frozen is None else FINE_TUNING
    return options.recipe or (teacher.recipe if teacher else "default")


def choose_plan(precision: str | None, device: Device, class_count: int = 2) -> str:
    """Return the plan for this kind of device. Its speed and load have no influence."""
    if device.is_gpu or (precision or device.precision) != "float32":
        return FULL_PLAN
    return LIGHT_SCENE_PLAN if class_count >= MIN_SCENE_CLASSES else LIGHT_PLAN


def compute_default_size(image_sizes: Sequence[Size], plan: str | None = None) -> Size:
    """Return a working size with the median aspect ratio. Only a frozen `plan` upscales."""
    aspect = statistics.median_low(width / height for height, width in image_sizes)
    pixels = statistics.median_low(width * height for height, width in image_sizes)
    target_pixels = min(pixels, WORKING_PIXELS)
    if plan:
        target_pixels = min(MAX_UPSCALE**2 * pixels, PLANS[plan].pixels)
    height = math.sqrt(target_pixels / aspect)
    multiple = 1 if target_pixels == pixels and not plan else SIZE_MULTIPLE
    sides = height, height * aspect
    height, width = (max(1, round(side / multiple)) * multiple for side in sides)
    return height, width


class Geometry(NamedTuple):
    """The settings that are needed before the images can be decoded."""

    size: Size | None
    crop: Size | None
    resize: str
    levels: Levels | None = None
    plan: str = BASIC_PLAN

    @property
    def pixels(self) -> int:
        """Return the pixel count of one network input, without padding."""
        return math.prod(self.crop or self.size or ())

    @property
    def input_size(self) -> Size:
        return compute_input_size(self.crop or self.size)


def build_teacher_geometry(
    options: TrainingOptions,
    task: str,
    image_sizes: Sequence[Size],
    demo: bool = False,
    plan: str = FULL_PLAN,
) -> Geometry:
    """`plan` applies only to a frozen recipe that derives its size from the images."""
    recipe = get_recipe(task, resolve_recipe_name(options))
    frozen_plan = plan if recipe.frozen and not recipe.size else None
    size: Size | None = recipe.size or compute_default_size(image_sizes, frozen_plan)
    if demo:
        defaults = TASK_DEFAULTS[task]
        size = defaults.frozen_demo_size if recipe.frozen else defaults.demo_size
    crop = None if demo else recipe.crop
    if crop and not options.size:  # no larger than the images
        heights, widths = zip(*image_sizes, strict=True)
        crop = min(crop[0], max(heights)), min(crop[1], max(widths))
    geometry = _build_geometry(options, None if options.crop or crop else size, crop, recipe)
    return geometry._replace(plan=frozen_plan or BASIC_PLAN)


def adjust_for_thin_class(
    geometry: Geometry, class_width: float, image_sizes: Sequence[Size]
) -> Geometry:
    """Return a geometry at which a thin class stays connected.

    `class_width` is its width in pixels at `geometry`. The size never exceeds the original images,
    and a large size is tiled.
    """
    assert geometry.size
    original_side = statistics.median_low(map(max, image_sizes))
    if class_width >= MIN_CLASS_WIDTH or original_side <= max(geometry.size):
        return geometry
    factor = min(TARGET_CLASS_WIDTH / class_width, original_side / max(geometry.size))
    height, width = (
        math.ceil(factor * side / SIZE_MULTIPLE) * SIZE_MULTIPLE for side in geometry.size
    )
    if factor**2 <= TILING_THRESHOLD:
        return geometry._replace(size=(height, width))
    # A square bound scales portrait and landscape images equally. With tiles, it adds no padding.
    side = max(height, width)
    tile_side = round(math.sqrt(geometry.pixels) / SIZE_MULTIPLE) * SIZE_MULTIPLE
    crop = min(tile_side, height), min(tile_side, width)
    return geometry._replace(size=(side, side) if side < original_side else None, crop=crop)


def build_student_geometry(options: TrainingOptions, teacher: Settings) -> Geometry:
    name, size = resolve_recipe_name(options, teacher), teacher.size
    # Undo the upscaling for a frozen encoder, but keep a size chosen for thin classes.
    if name == FAST and teacher.recipe in HEAD_RECIPES and size and not teacher.crop:
        is_upscaled = WORKING_PIXELS < math.prod(size) < 1.1 * PLANS[teacher.plan].pixels
        size = compute_default_size([size]) if is_upscaled else size
    geometry = _build_geometry(options, size, teacher.crop, get_recipe(teacher.task, name))
    return geometry._replace(levels=teacher.levels, plan=teacher.plan)


def _build_geometry(
    options: TrainingOptions, size: Size | None, crop: Size | None, recipe: Recipe
) -> Geometry:
    size = parse_size(options.size) if options.size else size
    crop = parse_size(options.crop) if options.crop else crop
    if size and crop:
        crop = min(crop[0], size[0]), min(crop[1], size[1])
        if crop == size and options.crop:
            raise UserError(
                f"--crop {options.crop} covers the working resolution {size[0]}x{size[1]}, "
                "so it has no effect. Raise --size."
            )
    return Geometry(size, None if crop == size else crop, recipe.resize)


def choose_cpu_width(trained_pixels: float) -> int:
    """Return the largest U-Net width that trains on `trained_pixels` within CPU_FLOP_BUDGET."""
    for width in (FULL_WIDTH, 32):
        step_flop = 3 * FORWARD_FLOP_PER_PIXEL * (width / FULL_WIDTH) ** 2
        if trained_pixels * step_flop <= CPU_FLOP_BUDGET:
            return width
    return 16


def limit_batch_size(
    batch_size: int,
    network: Mapping[str, Any],
    pixels: int,
    class_count: int,
    precision: str | None,
    device: Device,
) -> int:
    """Return `batch_size`, halved until a training step is estimated to fit in GPU memory."""
    if network["frozen"]:  # a head trains on small crops
        return batch_size
    image_bytes = _estimate_activation_bytes(network, pixels, precision or device.precision)
    image_bytes += pixels * class_count * CLASS_BYTES
    memory = device.count * device.gpu_memory
    while device.is_gpu and batch_size > 3 and batch_size * image_bytes > 0.8 * memory:
        batch_size //= 2
    return batch_size


def choose_prediction_batch_size(
    settings: Settings,
    views: Views,
    class_count: int,
    network_count: int,
    precision: str,
    device: Device,
) -> int:
    """Return the number of images or tiles to predict per call, each with all its `views`."""
    pixels = math.prod(settings.input_size)
    max_batch_size = (MAX_GPU_PIXELS if device.is_gpu else MAX_CPU_PIXELS) // (views.count * pixels)
    if device.is_gpu:
        max_view_pixels = round(pixels * max(views.scales) ** 2)
        training_bytes = _estimate_activation_bytes(vars(settings), max_view_pixels, precision)
        view_bytes = INFERENCE_MEMORY_FRACTION * training_bytes
        view_bytes += network_count * pixels * class_count * CLASS_BYTES
        # The next batch starts while this batch's results are still in memory.
        available_bytes = device.gpu_memory / 2
        max_batch_size = min(max_batch_size, int(available_bytes / (views.count * view_bytes)))
    return 1 << max(max_batch_size, 1).bit_length() - 1


def _estimate_activation_bytes(network: Mapping[str, Any], pixels: int, precision: str) -> int:
    """Return the estimated bytes of activations that a training step retains per image."""
    backbone = BACKBONES.get(network["backbone"])
    unet_activations = UNET_ACTIVATIONS * (network["width"] or FULL_WIDTH)
    values_per_pixel = backbone.activations if backbone else unet_activations
    total_bytes = pixels * values_per_pixel * (4 if precision == "float32" else 2)
    if backbone:  # attention matrices, in float32
        total_bytes += 4 * backbone.attention_heads * (pixels // backbone.patch_size**2) ** 2
    return total_bytes
