"""One-line descriptions of the device, a model, its training and test-time views."""

import math
from typing import TYPE_CHECKING

from omni_tf.config.settings import Settings, Views
from omni_tf.runtime.backend import get_backend_name, get_device
from omni_tf.runtime.startup import is_onednn_unused
from omni_tf.storage import ModelDirectory

# `check` and ONNX prediction must not import Keras.
if TYPE_CHECKING:
    import keras


def describe_device() -> str:
    device, hint = get_device(), ""
    if not device.is_gpu and is_onednn_unused():
        hint = " (TF_ENABLE_ONEDNN_OPTS=1 trains faster; see docs/performance.md)"
    count_prefix = f"{device.count} x " if device.count > 1 else ""
    return f"{count_prefix}{device.name}{hint}, {get_backend_name()}"


def describe_network(settings: Settings) -> str:
    variant = f"on {settings.backbone}" if settings.backbone else f"of width {settings.width}"
    network = "custom model" if settings.network else f"{settings.model} {variant}"
    size = "{}x{}".format(*settings.size) if settings.size else "of the originals"
    crop = " in crops of {}x{}".format(*settings.crop) if settings.crop else ""
    return f"recipe {settings.recipe}, {network}, working resolution {size}{crop}"


def describe_model(settings: Settings, network: "keras.Model") -> str:
    parameter_count = sum(math.prod(weight.shape) for weight in network.trainable_weights)
    return f"{describe_network(settings)}, {parameter_count:,} parameters"


def describe_training(model: ModelDirectory) -> str:
    spec, settings = model.spec, model.spec.settings
    unit = "crops" if settings.uses_training_crops else "images"
    line = f"{settings.steps:,} steps of {settings.batch_size} {unit} in {model.precision}"
    if settings.loss:
        line += f", custom loss {settings.loss.rpartition('-')[0]}"
    elif settings.tversky != "none":
        weights = f"alpha {settings.alpha:g} and beta {settings.beta:g}"
        line += f", {settings.tversky} Tversky with {weights}"
    if spec.start:
        line += f", from the weights of {spec.start['name']}"
    if spec.student:
        line += f"; {spec.student.count_unlabeled(settings.batch_size)} per step are unlabeled"
        if (
            semi_supervised_steps := settings.count_semi_supervised_steps(spec.student)
        ) < settings.steps:
            line += f", up to step {semi_supervised_steps:,}"
    return line


def describe_views(views: Views) -> str:
    if views == Views():
        return "the original image"
    parts = ["no flips" if not views.flips else "random flips" if views.random_flips else "flips"]
    if views.scales != (1,):
        parts.append("scales " + " ".join(f"{scale:g}" for scale in views.scales))
    if views.jitter != (1, 1):
        parts.append("jitter {:g} to {:g}".format(*views.jitter))
    return f"{views.count} views ({', '.join(parts)})"
