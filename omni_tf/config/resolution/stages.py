"""The stages of a teacher and of its student: settings, views and the selection of images."""

import math
from dataclasses import replace

from omni_tf.config import Selection, StudentOptions, TrainingOptions, ViewOptions
from omni_tf.config.pipeline import StageConfig
from omni_tf.config.recipes import HEAD_RECIPES, THESIS_JITTER, Recipe, get_recipe
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.settings import (
    build_student_settings,
    build_teacher_settings,
    should_start_from_teacher,
)
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.config.settings import Settings, Views
from omni_tf.runtime.messages import UserError


def resolve_teacher_stage(
    options: TrainingOptions, geometry: Geometry, context: TrainingContext
) -> StageConfig:
    return StageConfig(
        settings=build_teacher_settings(options, geometry, context),
        has_fixed_batch_size=bool(options.batch_size),
        has_fixed_steps=bool(options.steps),
    )


def resolve_student_stage(
    options: StudentOptions, context: TrainingContext, teacher: Settings, round_number: int = 1
) -> StageConfig:
    settings, student = build_student_settings(options, context, teacher, round_number)
    views, recipe = resolve_views(options, settings), get_recipe(settings.task, settings.recipe)
    return StageConfig(
        settings=settings,
        from_teacher=should_start_from_teacher(options, settings, teacher),
        has_fixed_batch_size=bool(options.batch_size),
        has_fixed_steps=bool(options.steps),
        student=student,
        views=views,
        select=_resolve_selection(options, recipe, views) if student.reads_store else "none",
        keep=options.keep if isinstance(options.keep, int) else None,
    )


def _resolve_selection(options: StudentOptions, recipe: Recipe, views: Views) -> Selection:
    default_method = "aleatoric" if options.keep else recipe.select
    method = options.select or ("none" if options.keep == "all" else default_method)
    if method == "aleatoric" and views.count < 2:
        raise UserError(
            "--select aleatoric compares views, but the view count is 1. Raise --views, or use "
            "another --select, or --keep all."
        )
    return method


def resolve_views(options: ViewOptions, settings: Settings, tta: bool = False) -> Views:
    """Return the views for pseudo-labeling or, with `tta`, for test-time augmentation."""
    views = get_recipe(settings.task, settings.recipe).views
    is_requested = tta or options.views or options.scales or options.view_jitter
    if isinstance(options, StudentOptions) and settings.recipe in HEAD_RECIPES:
        selection = options.select or (isinstance(options.keep, int) and "aleatoric")
        is_requested = is_requested or selection == "aleatoric"  # that method compares views
    if views.count == 1 and is_requested:
        views = get_recipe(settings.task, "default").views  # the model's recipe defines none
    elif views.count == 1:
        return views
    scales = tuple(float(scale) for scale in options.scales or views.scales)
    views = replace(views, flips=settings.flip)
    distinct_count = views.per_scale * len(scales)
    count = options.views or (views.count if views.random_flips else distinct_count)
    used_scales = scales[: math.ceil(count / views.per_scale)]
    if options.scales and used_scales != scales:
        min_views = distinct_count - views.per_scale + 1
        raise UserError(f"{len(scales)} --scales need --views {min_views} or more.")
    if count == 1 and not options.view_jitter:
        return Views(scales=used_scales if options.scales else (1.0,))
    # Without jitter, views beyond the distinct flips and scales would be duplicates.
    low, high = options.view_jitter or (THESIS_JITTER if count > distinct_count else views.jitter)
    return replace(views, count=count, scales=used_scales, jitter=(low, high))
