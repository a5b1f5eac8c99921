"""The network's settings, and digests that identify a user-defined model or loss."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omni_tf.config import TrainingOptions
from omni_tf.config.recipes import TASK_DEFAULTS, Recipe, get_recipe
from omni_tf.config.resolution.sizes import FULL_WIDTH, Geometry, choose_cpu_width
from omni_tf.config.settings import (
    BACKBONES,
    CUSTOM_MODEL,
    DEFAULT_BACKBONES,
    RESNET,
    TRANSFORMER_MODEL,
    Settings,
)
from omni_tf.runtime.backend import Device
from omni_tf.runtime.files import compute_fingerprint
from omni_tf.runtime.messages import UserError, format_truncated_list

DEMO_WIDTH = 8
MAX_LEARNING_RATE = 6e-3

ARCHITECTURE_FIELDS = ("model", "backbone", "width", "head", "network")
NETWORK_FIELDS = (*ARCHITECTURE_FIELDS, "frozen", "weights", "encoder_rate", "learning_rate")

UNSAFE_CLASS_NAMES = {
    "Lambda",
    "__lambda__",
    "TFSMLayer",
    "TorchModuleWrapper",
    "JaxLayer",
    "FlaxLayer",
}


class TrainingContext(NamedTuple):
    """The properties of the data and the device on which the settings depend."""

    task: str
    labeled_count: int
    device: Device
    demo: bool = False
    may_flip: bool = True
    class_count: int = 1
    sparse_count: int = 0  # of the labeled images, those with scribbles, clicks or boxes


def resolve_network_settings(
    options: TrainingOptions,
    name: str,
    geometry: Geometry,
    context: TrainingContext,
    teacher: Settings | None = None,
) -> dict[str, Any]:
    """Return the values of NETWORK_FIELDS. Those that `options` omit come from `teacher`."""
    recipe = get_recipe(context.task, name)
    is_same_recipe = teacher is not None and teacher.recipe == name
    model = options.model or (teacher.model if teacher and is_same_recipe else recipe.model)
    if options.own_model or (model == CUSTOM_MODEL and options.width):
        model = CUSTOM_MODEL if options.own_model else "unet"
    family = BACKBONES[options.backbone].family if options.backbone else None
    if family and not options.model:
        keeps_model = model == "pyramid" or (teacher and teacher.model == model == "unet")
        resnet_model = model if keeps_model else TASK_DEFAULTS[context.task].resnet_model
        model = resnet_model if family == RESNET else TRANSFORMER_MODEL
    default_backbone = BACKBONES.get(DEFAULT_BACKBONES.get(model) or "")
    if family and not (default_backbone and family == default_backbone.family):
        raise UserError(f"--backbone {options.backbone} does not belong to --model {model}.")
    parent = teacher if teacher and teacher.model == model else None
    backbone: str | None = options.backbone
    if model == CUSTOM_MODEL:
        return _resolve_custom_settings(options, recipe, context, parent)
    if model != "unet":
        backbone = backbone or (parent.backbone if parent else DEFAULT_BACKBONES[model])
    elif not (backbone or options.width):
        backbone = parent.backbone if parent else None if context.demo else recipe.unet_backbone
    width = (
        options.width
        or (parent.width if parent else None)
        or _choose_default_width(recipe, geometry, context)
    )
    network: dict[str, Any] = {
        "model": model,
        "backbone": backbone,
        "width": None if backbone else width,
        "head": recipe.head,
        "network": None,
        "frozen": recipe.frozen,
        "weights": parent.weights if parent and parent.backbone == backbone else None,
        "encoder_rate": 1.0,
        "learning_rate": recipe.settings["learning_rate"],
    }
    if backbone:
        network["encoder_rate"] = recipe.encoder_rates.get(BACKBONES[backbone].family, 1.0)
    elif recipe.rate_times_width:
        # An Adam step changes the output of a narrow layer less than that of a wide one.
        network["learning_rate"] = min(round(recipe.rate_times_width / width, 6), MAX_LEARNING_RATE)
    if (
        parent
        and is_same_recipe
        and all(getattr(parent, key) == network[key] for key in ARCHITECTURE_FIELDS)
    ):
        network = {key: getattr(parent, key) for key in NETWORK_FIELDS}
    if options.weights:
        network["weights"] = str(Path(options.weights).expanduser().resolve())
    return network


def _resolve_custom_settings(
    options: TrainingOptions, recipe: Recipe, context: TrainingContext, teacher: Settings | None
) -> dict[str, Any]:
    if "own_model" in (task := TASK_DEFAULTS[context.task]).unused_options:
        raise UserError(f"A custom model supports only masks, not {task.subject}.")
    digest = compute_network_digest(options.own_model) if options.own_model else None
    if teacher and digest in (None, teacher.network):
        return {key: getattr(teacher, key) for key in NETWORK_FIELDS}
    return dict.fromkeys(NETWORK_FIELDS) | {
        "model": CUSTOM_MODEL,
        "network": digest,
        "frozen": False,
        "encoder_rate": 1.0,
        "learning_rate": recipe.settings["learning_rate"],
    }


def _choose_default_width(recipe: Recipe, geometry: Geometry, context: TrainingContext) -> int:
    if context.demo:
        return DEMO_WIDTH
    if (batch_size := recipe.cpu_batch_size) and not context.device.is_gpu:
        steps = recipe.teacher_steps(context.labeled_count, batch_size)
        return choose_cpu_width(geometry.pixels * batch_size * steps)
    return FULL_WIDTH


def iter_config_entries(config: Any) -> Iterator[dict[str, Any]]:
    """Yield each dictionary in a Keras configuration, at any depth."""
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from iter_config_entries(child)


def serialize_model(model: Any) -> dict[str, Any]:
    """Return the config of `model`, or raise UserError if loading it would run custom code."""
    try:
        config = json.loads(model.to_json())
    except (NotImplementedError, TypeError, ValueError) as error:
        raise UserError(f"Your model cannot be saved: {error}") from error
    unsafe_names = []
    for entry in iter_config_entries(config):
        module, name = entry.get("module", "keras") or "", entry.get("class_name")
        is_known = module.split(".")[0] in ("keras", "omni_tf") or name == "Functional"
        if name in UNSAFE_CLASS_NAMES or (name and not is_known):
            unsafe_names.append(entry.get("registered_name") or name)
        if isinstance(activation := entry.get("activation"), str) and ">" in activation:
            unsafe_names.append(activation)
    if unsafe_names:
        names = format_truncated_list(list(dict.fromkeys(unsafe_names)))
        raise UserError(
            f"Your model contains custom code ({names}), which loading a run never executes. "
            "Build it with keras.Model(inputs, outputs) or Sequential, from Keras's layers and "
            "keras.ops."
        )
    return config


def compute_network_digest(model: Any) -> str:
    """Return a digest of the layers and their weights, but not of their generated names."""
    config = serialize_model(model)
    for entry in list(iter_config_entries(config)):
        entry.pop("shared_object_id", None)
        entry.pop("compile_config", None)
    text = json.dumps(config)
    names = dict.fromkeys(re.findall(r'"name": ("[^"]*")', text))
    name_indices = {name: str(index) for index, name in enumerate(names)}
    name_pattern = r'("name": |"keras_history": \[|_layers": \[+|\], \[)("[^"]*")'
    text = re.sub(name_pattern, lambda match: match[1] + name_indices.get(match[2], match[2]), text)
    weight_digests = [hashlib.sha256(w.tobytes()).hexdigest() for w in model.get_weights()]
    return compute_fingerprint(text, weight_digests)


def compute_loss_id(loss: Any) -> str | None:
    """Return the name of `loss` with a digest of its bytecode, arguments and closure."""
    if loss is None:
        return None
    if not callable(loss):
        raise UserError(f"loss takes a Keras loss or a function; got {loss!r}.")
    function = loss.func if isinstance(loss, partial) else getattr(loss, "fn", loss)
    function = getattr(function, "call", function)
    state = [getattr(loss, key, None) for key in ("args", "keywords", "__defaults__", "__dict__")]
    with suppress(TypeError):
        state += inspect.getclosurevars(function)[:2]
        state += function.__code__.co_code, function.__code__.co_names, function.__code__.co_consts
    name = getattr(loss, "name", None) or getattr(function, "__name__", type(loss).__name__)
    # Memory addresses and source locations differ between processes.
    description = re.sub(r" at 0x[0-9a-f]+|, file .*?, line [0-9]+", "", repr(state))
    return f"{name}-{compute_fingerprint(description)}"
