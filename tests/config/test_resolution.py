"""Resolving options, recipes and devices into the settings of a teacher and a student."""

from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
from config_helpers import H100, SMALL_GPU, T4, resolve_student, resolve_teacher

from omni_tf.config import DistillOptions, TrainOptions
from omni_tf.config.recipes import RECIPES
from omni_tf.config.resolution.network import TrainingContext
from omni_tf.config.resolution.settings import build_teacher_settings
from omni_tf.config.resolution.sizes import build_teacher_geometry, compute_default_size
from omni_tf.config.resolution.stages import resolve_views
from omni_tf.config.settings import BACKBONES, DEFAULT_BACKBONES, Views
from omni_tf.runtime.backend import Device
from omni_tf.runtime.messages import UserError


def test_the_thesis_recipe_has_the_published_schedule():
    settings = resolve_teacher(2416, recipe="thesis")
    assert (settings.steps, settings.batch_size, settings.width) == (150 * 151, 16, 64)
    assert (settings.alpha, settings.beta, settings.tversky) == (0.3, 0.7, "pooled")
    assert settings.learning_rate == 1e-4
    for round_number, epochs in (1, 300), (2, 200):
        settings, _ = resolve_student(settings, 2416, round_number=round_number)
        assert (settings.steps, settings.alpha, settings.beta) == (epochs * 2416 // 10, 1, 1)


@pytest.mark.parametrize("recipe", ["default", "thesis"])
def test_the_steps_grow_with_the_labeled_count_within_bounds(recipe):
    small, large = (resolve_teacher(count, recipe=recipe) for count in (20, 3000))
    assert 1500 <= small.steps < large.steps < 40_000


def test_precision_batch_size_and_width_depend_on_the_device():
    devices = H100, T4, SMALL_GPU, Device(), Device(bfloat16_cpu=True)
    resolved = [(device.precision, resolve_teacher(device=device)) for device in devices]
    assert [(precision, s.batch_size, s.width) for precision, s in resolved] == [
        ("mixed_bfloat16", 16, 64),
        ("mixed_float16", 16, 64),
        ("float32", 2, 64),
        ("float32", 8, 16),
        ("mixed_bfloat16", 8, 16),
    ]
    assert resolve_teacher(device=Device(), recipe="thesis").width == 64


def test_the_batch_size_accounts_for_classes_and_attention_maps():
    assert [resolve_teacher(device=T4, class_count=n).batch_size for n in (20, 255)] == [16, 8]
    # Apart from its attention maps, the transformer has fewer activations than the ResNet.
    transformer = resolve_teacher(device=T4, model="dinov2", size="1024x1024")
    resnet = resolve_teacher(device=T4, backbone="resnet50", size="1024x1024")
    assert transformer.batch_size < resnet.batch_size


def test_only_a_requested_precision_is_a_setting_and_only_float32_is_inherited():
    assert resolve_teacher(device=Device()) == resolve_teacher(device=Device(bfloat16_cpu=True))
    for requested, inherited in (None, None), ("mixed_float16", None), ("float32", "float32"):
        teacher = resolve_teacher(precision=requested)
        student, _ = resolve_student(teacher)
        assert (teacher.precision, student.precision) == (requested, inherited)


def test_a_student_inherits_its_teachers_network_but_not_alpha_and_beta():
    teacher = resolve_teacher(alpha=0.1, beta=0.9, width=8, steps=30, batch_size=4, seed=5)
    student, _ = resolve_student(teacher)
    assert (student.width, student.steps, student.batch_size, student.seed) == (8, 30, 4, 5)
    assert (student.alpha, student.beta) == (0.5, 0.5)


def test_an_epoch_is_a_pass_over_the_labeled_images():
    teacher = resolve_teacher(160, epochs=2)
    assert teacher.steps == 20
    assert resolve_student(teacher, 160, epochs=2)[0].steps == 32
    crops_per_image = 16
    head = resolve_teacher(12, epochs=2, frozen=True, image_size=(512, 512))
    assert head.steps == 2 * crops_per_image


@pytest.mark.parametrize(
    ("original_size", "expected"),
    [
        ((1024, 2048), (256, 512)),
        ((360, 480), (320, 416)),
        ((5000, 2500), (512, 256)),
        ((14, 20), (14, 20)),
    ],
)
def test_the_default_size_has_the_typical_aspect_ratio(original_size, expected):
    assert compute_default_size([original_size, original_size, (7, 900)]) == expected


def test_view_options_override_the_recipes_views():
    def get_views(recipe="default", **options):
        return resolve_views(DistillOptions(**options), resolve_teacher(recipe=recipe))

    assert get_views("thesis") == Views(16, (1,), (1, 1.2), random_flips=True)
    assert get_views("thesis", view_jitter=(0.5, 2)).jitter == (0.5, 2)
    assert get_views("thesis", views=1) == get_views(views=1) == Views()
    assert get_views(scales=[1, 2]) == Views(4, (1, 2))
    assert get_views(views=2) == Views(2)
    assert get_views(views=16).jitter == (1, 1.2)
    with pytest.raises(UserError, match="need --views 3"):
        get_views(views=2, scales=[1, 2])


def test_the_poster_recipe_has_the_published_settings():
    settings = resolve_teacher(15, image_size=(1024, 2048), recipe="poster")
    assert (settings.model, settings.size, settings.crop) == ("deeplabv3plus", None, (513, 513))
    assert (settings.steps, settings.batch_size) == (50_000, 8)
    assert (settings.optimizer, settings.ema) == ("sgd", 0.998)
    for round_number in 1, 2:
        settings, student = resolve_student(settings, 15, round_number=round_number)
        assert (settings.steps, settings.get_sub_batch_sizes(student)) == (140_000, (8, 24))
    assert resolve_teacher(image_size=(360, 480), recipe="poster").crop == (360, 480)


def test_a_student_may_have_another_network():
    teacher = resolve_teacher(backbone="small", weights="/weights")
    assert (teacher.model, teacher.width, teacher.encoder_rate) == ("dinov2", None, 0.02)
    inherited, _ = resolve_student(teacher)
    assert (inherited.backbone, inherited.weights) == ("small", "/weights")
    unet, _ = resolve_student(teacher, model="unet")
    assert (teacher.learning_rate, unet.learning_rate) == (1e-3, 1.5e-3)
    assert (unet.backbone, unet.weights, unet.width, unet.encoder_rate) == (None, None, 64, 1)


def test_a_student_with_another_network_gets_that_networks_steps_and_batch_size():
    teacher = resolve_teacher(model="dinov2", steps=200, batch_size=2, rotation=30)
    student, _ = resolve_student(teacher, model="unet")
    default = resolve_teacher()
    assert (student.steps, student.batch_size) == (default.steps, default.batch_size) != (200, 2)
    assert student.rotation == 30


@pytest.mark.parametrize("model", ["unet", "deeplabv3plus"])
def test_a_students_backbone_keeps_the_teachers_model(model):
    student, _ = resolve_student(resolve_teacher(model=model), backbone="resnet18")
    assert (student.model, student.backbone) == (model, "resnet18")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("dinov2", "detail", True, "online")),
        ({"frozen": False}, ("dinov2", "detail", False, "online")),
        ({"model": "unet"}, ("unet", None, False, "stored")),
        ({"width": 8}, ("unet", None, False, "stored")),
        ({"views": 2}, ("dinov2", "detail", True, "both")),
        ({"from_teacher": False}, ("dinov2", "detail", True, "both")),
        ({"rounds": 2}, ("dinov2", "detail", True, "both")),
        ({"backbone": "base"}, ("dinov2", "detail", True, "both")),
    ],
)
def test_the_network_and_pseudo_labels_of_a_frozen_teachers_student(options, expected):
    teacher = resolve_teacher(frozen=True, rotation=30)
    settings, student = resolve_student(teacher, **options)
    assert (settings.size, settings.rotation) == (teacher.size, 30)
    assert (settings.model, settings.head, settings.frozen, student.pseudo_labels) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "dinov2", "width": 8}, "--width has no effect"),
        ({"frozen": True, "encoder_rate": 1}, "--encoder-rate has no effect"),
        ({"frozen": True, "model": "unet"}, "--frozen requires --model dinov2"),
        ({"frozen": True, "recipe": "thesis"}, "--frozen requires --model dinov2"),
        ({"weights": "directory"}, "--weights has no effect"),
        ({"model": "dinov2", "backbone": "resnet18"}, "--backbone resnet18 .* --model dinov2"),
        ({"tversky": "none", "alpha": 0.3}, "--alpha has no effect"),
        ({"tversky": "none", "cross_entropy": 0}, "no loss"),
        ({"pseudo_labels": "stored", "threshold": 0.5}, "--threshold has no effect"),
        ({"pseudo_labels": "online", "drop": 0.2}, "--drop has no effect"),
        ({"pseudo_labels": "online", "ema": 0}, "raise --ema"),
        ({"batch_size": 2, "mix": "cow"}, "--mix has no effect"),
        ({"batch_size": 1}, "--batch-size 2 or more"),
    ],
)
def test_an_ineffective_or_contradictory_option_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        resolve_student(resolve_teacher(), **options)


def test_python_callers_get_the_checks_of_the_command_line():
    options = DistillOptions(teachers="teacher", unlabeled="/photos", keep="all", labeled="a.txt")
    assert (options.teachers, options.unlabeled) == (["teacher"], ["/photos"])
    with pytest.raises(UserError, match="--tversky takes per-class, pooled, none"):
        TrainOptions(tversky="Pooled")


def test_a_narrow_unet_has_a_higher_learning_rate_unless_overridden():
    learning_rates = [resolve_teacher(width=width).learning_rate for width in (64, 32, 16, 4)]
    assert learning_rates == [1.5e-3, 3e-3, 6e-3, 6e-3]
    assert resolve_teacher(width=16, recipe="thesis").learning_rate == 1e-4
    student, _ = resolve_student(resolve_teacher(width=16, learning_rate=0.02))
    assert student.learning_rate == 0.02


@pytest.mark.parametrize(
    ("device_count", "expected"),
    [(1, (10, 6)), (2, (10, 6)), (3, (12, 6)), (8, (8, 8)), (16, (16, 16))],
)
def test_both_sub_batches_are_multiples_of_the_device_count(device_count, expected):
    device = replace(H100, count=device_count)
    settings, student = resolve_student(resolve_teacher(device=device), device=device)
    assert settings.get_sub_batch_sizes(student) == expected


def test_option_choices_match_the_registries():
    type_hints = get_type_hints(TrainOptions)
    for field, table in ("model", DEFAULT_BACKBONES), ("backbone", BACKBONES), ("recipe", RECIPES):
        assert set(get_args(get_args(type_hints[field])[0])) == table.keys()


@pytest.mark.parametrize(
    ("labeled_count", "plan", "expected"),
    [
        (31, "light", (400, 800, (8, 4), 534)),
        (32, "light", (600, 1200, (10, 2), 800)),
        (3000, "light", (800, 1600, (10, 2), 1068)),
        (46, "light-scenes", (600, 1500, (10, 2), 1000)),
        (46, "basic", (400, 2000, (6, 6), 2000)),
        (13, "full", (400, 2000, (8, 4), 1334)),
        (3000, "full", (400, 2000, (10, 2), 1334)),
    ],
)
def test_a_heads_steps_and_batches_follow_the_labeled_count(labeled_count, plan, expected):
    options = TrainOptions(model="dinov2", frozen=True)
    geometry = build_teacher_geometry(options, "segmentation", [(360, 480)], plan=plan)
    context = TrainingContext("segmentation", labeled_count, Device())
    teacher = build_teacher_settings(options, geometry, context)
    settings, student = resolve_student(teacher, labeled_count, Device())
    sizes, semi_supervised_steps = (
        settings.get_sub_batch_sizes(student),
        settings.count_semi_supervised_steps(student),
    )
    assert (teacher.steps, settings.steps, sizes, semi_supervised_steps) == expected
    assert settings.get_sub_batch_sizes(student, semi_supervised_steps - 1) == sizes


def test_a_small_batch_keeps_two_unlabeled_crops_to_mix():
    settings, student = resolve_student(resolve_teacher(model="dinov2", frozen=True), batch_size=4)
    assert settings.get_sub_batch_sizes(student) == (2, 2)


def test_a_labeled_tail_has_at_least_one_validation_interval_or_is_rejected():
    teacher = resolve_teacher(model="dinov2", frozen=True)
    settings, student = resolve_student(teacher, labeled_tail=0.01, steps=300)
    assert [settings.get_sub_batch_sizes(student, step)[1] for step in (199, 200)] == [2, 0]
    with pytest.raises(UserError, match="--labeled-tail needs more than 50 steps"):
        resolve_student(teacher, labeled_tail=0.5, steps=40)


def test_partial_masks_and_fine_tuning_use_the_pool_in_all_steps():
    teacher = resolve_teacher(model="dinov2", frozen=True)
    for options in {"partial_masks": "coarse"}, {"frozen": False}, {"labeled_tail": 0}:
        settings, student = resolve_student(teacher, **options)
        assert settings.count_semi_supervised_steps(student) == settings.steps
