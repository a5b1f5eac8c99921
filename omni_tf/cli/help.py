"""The commands' options as the command line shows them: the primary flags first, then groups."""

from dataclasses import MISSING, fields, is_dataclass, make_dataclass
from inspect import get_annotations
from typing import Annotated, Any, get_type_hints

import tyro
from docstring_parser import parse_from_object

from omni_tf import config

COMMANDS: dict[str, Any] = {
    "run": config.RunOptions,
    "check": config.CheckOptions,
    "train": config.TrainOptions,
    "distill": config.DistillOptions,
    "evaluate": config.EvaluateOptions,
    "suggest": config.SuggestOptions,
    "predict": config.PredictOptions,
    "export": config.ExportOptions,
}
TYRO_CONFIG: Any = (tyro.conf.DisallowNone,)
# The commands with many flags list these first, and the others by the class that declares them.
PRIMARY_FIELDS = {
    "run": "data unlabeled run minutes fast labeled from_run weights",
    "train": "data run model frozen steps labeled name overwrite",
    "distill": "run unlabeled control teachers rounds steps name overwrite",
}


def print_help(command: str, program: str | None) -> None:
    """Print the flags of `command` in groups, and exit."""
    options_type = COMMANDS[command]
    defaults = {field.name: field.default for field in fields(options_type)}
    primary_names = PRIMARY_FIELDS.get(command, "").split() or list(defaults)
    type_hints = get_type_hints(options_type, include_extras=True)
    bases: list[Any] = [base for base in reversed(options_type.__mro__) if is_dataclass(base)]
    documented = (parameter for base in bases for parameter in parse_from_object(base).params)
    descriptions = {parameter.arg_name: parameter.description for parameter in documented}

    def build_field(name: str) -> tuple[str, Any, Any]:
        default = defaults[name]
        hint = "" if default in (None, False, (), MISSING) else f"(default: {default})"
        text = " ".join((descriptions[name] or "").split())
        marker = tyro.conf.arg(help=text, help_behavior_hint=hint)
        return name, Annotated[type_hints[name], marker], default

    groups = []
    for base in bases:
        if names := [name for name in get_annotations(base) if name not in primary_names]:
            is_inherited = base is not options_type
            title = base.__name__.removesuffix("Options").lower() if is_inherited else "more"
            group = make_dataclass(title, map(build_field, names), frozen=True)
            group.__doc__ = base.__doc__ if is_inherited else " "
            markers = tyro.conf.OmitArgPrefixes, tyro.conf.arg(name=title)
            groups.append((base.__name__, Annotated[group, *markers], group()))
    grouped = make_dataclass(command, [*map(build_field, primary_names), *groups], kw_only=True)
    description = options_type.__doc__
    tyro.cli(grouped, prog=program, description=description, args=["--help"], config=TYRO_CONFIG)
