"""Errors that the user can fix, and helpers to format their messages."""

import re
from collections.abc import Sequence
from importlib.util import find_spec


class UserError(Exception):
    """An error whose message names the invalid file or flag, and how to fix it."""


class FileLockedError(UserError):
    """A file cannot be replaced, as on Windows while another program has it open."""


class CorruptFileError(UserError, ValueError):
    """A file cannot be parsed in its expected format."""

    def __init__(self, path: object, cause: object, hint: str = "Restore it.") -> None:
        super().__init__(f"{path} is damaged or has an unexpected format ({cause}). {hint}")


def format_truncated_list(
    items: Sequence[object], max_items: int = 5, separator: str = ", "
) -> str:
    """Return the first `max_items` items as text, followed by the count of the others."""
    shown = [str(item) for item in items[:max_items]]
    if len(items) > max_items:
        shown.append(f"and {len(items) - max_items:,} more")
    return separator.join(shown)


def raise_errors(problems: Sequence[str]) -> None:
    """Raise one `UserError` that lists all `problems`, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        listing = format_truncated_list(problems, 50, "\n  ")
        raise UserError(f"{len(problems):,} problems:\n  {listing}")


def require_extra(extra: str, flag: str, *modules: str) -> None:
    """Raise unless `modules`, which `flag` needs and the package's `extra` provides, exist."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise UserError(
            f'{flag} needs {missing[0]}. In omni-tf\'s directory, run: pip install ".[{extra}]"'
        )


def escape_surrogates(text: str) -> str:
    r"""Return `text` as valid Unicode: the undecodable byte 0xE9 of a file name becomes `\xe9`."""
    text = re.sub("[\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) - 0xDC00:x}", text)
    return text.encode(errors="backslashreplace").decode()  # Windows allows any lone surrogate
