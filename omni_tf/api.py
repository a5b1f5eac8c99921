"""The public functions. Each converts its keywords to one options object, and executes that.

All take `listener`, a function that receives progress events in place of the console, and
`cancellation`, a token that stops the command. Their other keywords are the command's flags.
"""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import MISSING, fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from omni_tf import config
from omni_tf.config.base import BaseOptions
from omni_tf.report.console import open_console
from omni_tf.runtime.cancellation import CancellationToken
from omni_tf.runtime.distributed import get_cluster
from omni_tf.runtime.events import Listener, Observer, use_observer
from omni_tf.runtime.files import write_json
from omni_tf.runtime.messages import UserError, raise_errors
from omni_tf.runtime.startup import start_keras

if TYPE_CHECKING:
    import keras
    from numpy.typing import ArrayLike
    from PIL.Image import Image

    from omni_tf.inference.loaded_model import LoadedModel

    Arrays = ArrayLike | Sequence[ArrayLike | Image]
    Paths = str | Path | Sequence[str | Path]

# Imported on demand, since most of them import Keras.
IMPLEMENTATIONS: dict[type[BaseOptions], tuple[str, str]] = {
    config.RunOptions: ("omni_tf.pipeline.run", "run"),
    config.CheckOptions: ("omni_tf.pipeline.check", "check"),
    config.TrainOptions: ("omni_tf.pipeline.train", "train"),
    config.DistillOptions: ("omni_tf.pipeline.distill", "distill"),
    config.SuggestOptions: ("omni_tf.pipeline.suggest", "suggest"),
    config.EvaluateOptions: ("omni_tf.evaluation.evaluate", "evaluate"),
    config.ExportOptions: ("omni_tf.exporting.export", "export"),
    config.PredictOptions: ("omni_tf.inference.predict", "predict"),
    config.LoadOptions: ("omni_tf.inference.loaded_model", "load"),
}


def _expand_signature[F: Callable[..., Any]](options_type: type[BaseOptions]) -> Callable[[F], F]:
    """Return a decorator that shows the fields of `options_type` in place of `**options`."""

    def decorate(function: F) -> F:
        signature, hints = inspect.signature(function), get_type_hints(options_type)
        *parameters, _ = signature.parameters.values()
        for field in fields(options_type):
            if field.name not in (*signature.parameters, "own_model"):
                default = inspect.Parameter.empty if field.default is MISSING else field.default
                kind, annotation = inspect.Parameter.KEYWORD_ONLY, hints[field.name]
                parameters.append(
                    inspect.Parameter(field.name, kind, default=default, annotation=annotation)
                )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


@_expand_signature(config.RunOptions)
def run(
    *,
    images: Arrays | Paths | None = None,
    masks: Arrays | Paths | None = None,
    unlabeled: Arrays | Paths | None = None,
    val_images: Arrays | None = None,
    val_masks: Arrays | None = None,
    test_images: Arrays | None = None,
    test_masks: Arrays | None = None,
    classes: Sequence[str] | None = None,
    model: str | keras.Model | None = None,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Check the data, train a teacher, a student and its control, and write the report.

    Returns the content of metrics.json, which a notebook shows as tables and images.
    """
    return _call_command(config.RunOptions, **locals())


@_expand_signature(config.CheckOptions)
def check(
    *,
    images: Arrays | Paths | None = None,
    masks: Arrays | Paths | None = None,
    unlabeled: Arrays | Paths | None = None,
    val_images: Arrays | None = None,
    val_masks: Arrays | None = None,
    test_images: Arrays | None = None,
    test_masks: Arrays | None = None,
    classes: Sequence[str] | None = None,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Describe the data and draw its labels. Returns the findings, or raises for its problems."""
    return _call_command(config.CheckOptions, **locals())


@_expand_signature(config.TrainOptions)
def train(
    *,
    images: Arrays | Paths | None = None,
    masks: Arrays | Paths | None = None,
    unlabeled: Arrays | Paths | None = None,
    val_images: Arrays | None = None,
    val_masks: Arrays | None = None,
    test_images: Arrays | None = None,
    test_masks: Arrays | None = None,
    classes: Sequence[str] | None = None,
    model: str | keras.Model | None = None,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> Path:
    """Train a teacher on the labeled images. Returns the path of its model.keras."""
    return _call_command(config.TrainOptions, **locals())


@_expand_signature(config.DistillOptions)
def distill(
    *,
    images: Arrays | Paths | None = None,
    masks: Arrays | Paths | None = None,
    unlabeled: Arrays | Paths | None = None,
    val_images: Arrays | None = None,
    val_masks: Arrays | None = None,
    test_images: Arrays | None = None,
    test_masks: Arrays | None = None,
    classes: Sequence[str] | None = None,
    model: str | keras.Model | None = None,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> Path:
    """Train a student on labels and pseudo-labels. Returns the path of its model.keras."""
    return _call_command(config.DistillOptions, **locals())


@_expand_signature(config.EvaluateOptions)
def evaluate(
    *,
    images: Arrays | Paths | None = None,
    masks: Arrays | Paths | None = None,
    val_images: Arrays | None = None,
    val_masks: Arrays | None = None,
    test_images: Arrays | None = None,
    test_masks: Arrays | None = None,
    classes: Sequence[str] | None = None,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score the run's models and write its report. Returns the content of metrics.json."""
    return _call_command(config.EvaluateOptions, **locals())


@_expand_signature(config.SuggestOptions)
def suggest(
    *,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> Path:
    """Choose the images to label next. Returns the path of the zip for CVAT."""
    return _call_command(config.SuggestOptions, **locals())


@_expand_signature(config.PredictOptions)
def predict(
    images: Paths,
    out: str | Path,
    overlays: bool = False,
    confidence: bool = False,
    batch_size: int | None = None,
    *,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> dict[Path, Path]:
    """Write a mask, or the joints, for each image. Returns the output file of each image."""
    return _call_command(config.PredictOptions, **locals())


@_expand_signature(config.ExportOptions)
def export(
    *,
    out: str | Path,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **options: Any,
) -> Path:
    """Write a model for another runtime, and verify it against Keras. Returns its path."""
    return _call_command(config.ExportOptions, **locals())


@_expand_signature(config.LoadOptions)
def load(source: str | Path | None = None, **options: Any) -> LoadedModel:
    """Return a model to call on RGB arrays. `source` is a run directory or an ONNX file."""
    return _call_command(config.LoadOptions, **locals())


def _call_command(
    options_type: type[BaseOptions],
    options: dict[str, Any],
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
    **named: Any,
) -> Any:
    keywords = {name: value for name, value in named.items() if value is not None} | options
    if issubclass(options_type, config.TrainingOptions) and hasattr(named["model"], "layers"):
        keywords["own_model"] = keywords.pop("model")
    if "masks" in named:
        keywords = _store_arrays(options_type, keywords)
    try:
        inspect.signature(options_type).bind(**keywords)
    except TypeError as error:
        name = IMPLEMENTATIONS[options_type][1]
        raise UserError(f"{name}(): {error}. See help(omni_tf.{name}).") from None
    return execute_command(options_type(**keywords), listener, cancellation)


def _store_arrays(options_type: type[BaseOptions], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with any arrays saved in the run, so that other processes can resume."""
    from omni_tf.datasets.readers.arrays import replace_arrays_with_directories
    from omni_tf.storage import RunDirectory

    path = config.RunDirectoryOptions(run=keywords.get("run", config.RunDirectoryOptions.run)).run
    directory = RunDirectory(path)
    has_classes = (
        options_type in (config.DistillOptions, config.EvaluateOptions) and directory.exists
    )
    class_names = directory.read_data_record()["classes"] if has_classes else ()
    return replace_arrays_with_directories(keywords, directory.path, class_names)


def execute_command(
    options: BaseOptions,
    listener: Listener | None = None,
    cancellation: CancellationToken | None = None,
) -> Any:
    """Run the command of these options. Without a `listener`, it prints to the console."""
    json_paths = options.json if isinstance(options, config.CheckOptions) else None
    prints_json = json_paths is not None and not json_paths
    with ExitStack() as stack:
        if prints_json:  # stdout then holds nothing else
            stack.enter_context(redirect_stdout(sys.stderr))
        if not listener:
            listener = console = stack.enter_context(open_console())
            stack.enter_context(console.emit_heartbeats())
        stack.enter_context(use_observer(Observer(listener, cancellation or CancellationToken())))
        result = _call_implementation(options)
    if isinstance(options, config.CheckOptions):
        if prints_json:
            print(json.dumps(result, indent=1))
        elif json_paths:
            write_json(Path(json_paths[0]), result)
        raise_errors(result["problems"])
    return result


def _call_implementation(options: BaseOptions) -> Any:
    is_training = isinstance(options, config.TrainingOptions)
    is_onnx = isinstance(options, config.PredictorOptions) and options.export
    if not (is_onnx or isinstance(options, config.CheckOptions)):
        start_keras(is_training)
    module_name, function_name = IMPLEMENTATIONS[type(options)]
    command = getattr(import_module(module_name), function_name)
    if isinstance(options, config.TrainingOptions) and get_cluster().host_count > 1:
        from omni_tf.pipeline.hosts import run_on_hosts

        return run_on_hosts(command, options)
    return command(options)
