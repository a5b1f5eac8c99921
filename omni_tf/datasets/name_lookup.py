"""Find the images that `--labeled`, a list, or another file's name refers to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import partial
from itertools import zip_longest
from pathlib import Path

from omni_tf.datasets.cityscapes import IMAGE_SUFFIX
from omni_tf.datasets.dataset import Dataset, Example, split_suffix
from omni_tf.datasets.samples import Sample
from omni_tf.runtime.files import compute_fingerprint, read_lines
from omni_tf.runtime.messages import UserError, format_truncated_list, raise_errors

LabeledSelection = int | float | list[str] | None  # a count, a fraction, names, or all


class NameIndex:
    def __init__(self, examples: Iterable[Example]) -> None:
        self._by_suffix: dict[str, set[str]] = defaultdict(set)
        for example in examples:
            stem, suffix = split_suffix(example.name)
            for variant in {stem + suffix, stem, stem.removesuffix(IMAGE_SUFFIX.casefold())}:
                for path_suffix in _list_path_suffixes(variant):
                    self._by_suffix[path_suffix].add(example.name)

    def find_by_path(self, path: str) -> set[str]:
        """Return the names that share the longest suffix of components with `path`."""
        suffixes = _list_path_suffixes("".join(split_suffix(path)))
        matches = (self._by_suffix[suffix] for suffix in suffixes if suffix in self._by_suffix)
        return next(matches, set())

    def read_name_list(self, path: Path) -> list[tuple[int, str, set[str]]]:
        """Return a list's numbered lines, each with the names that it matches.

        A line that starts with # is a comment, unless an image's name also starts with it.
        """
        rows = read_lines(path)
        cells = (re.split(r"[\t,;]", line) for _, line in rows)
        column = self.select_name_column(list(zip_longest(*cells, fillvalue="")))
        lines = [(n, line, self.find_by_line(_slice_from_column(line, column))) for n, line in rows]
        return [
            (n, text, names)
            for n, text, names in lines
            if text[0] != "#" or (names and "/" not in text)
        ]

    def select_name_column(self, columns: Sequence[Sequence[str]]) -> int:
        """Return the index of the first column that names the most images.

        Bare numbers may be row or class ids, so any other match ranks above them.
        """

        def score_column(index: int) -> tuple[bool, int, bool]:
            cells = list(dict.fromkeys(cell.strip(' "') for cell in columns[index]))
            matches = [cell for cell in cells if cell and self.find_by_line(cell)]
            numbers = [cell for cell in cells if cell.isdigit()]
            is_counter = bool(numbers) and numbers == [str(n) for n in range(len(numbers))]
            has_names = not all(map(str.isdigit, matches))
            return has_names, len(matches), not (is_counter and index == 0)

        return max(range(len(columns)), key=score_column) if len(columns) > 1 else 0

    def find_by_line(self, line: str) -> set[str]:
        """Return the names that `line` matches. Its file suffix and other columns are optional."""
        text = line.replace("\\", "/").replace('"', "")
        # Try the first column first: the whole line may end with a mask of the same name.
        columns = [re.split(r"[\t,;]|(?<=\.\w{3})\s|(?<=\.\w{4})\s", text)[0].strip(), text]
        columns.append(text.split()[0] if text.split() else "")
        for column in columns:
            if names := self.find_by_path(column) or self.find_by_path(split_suffix(column)[0]):
                return names
        return set()


def _slice_from_column(line: str, column: int) -> str:
    """Return the line from `column` on."""
    cells = re.split(r"[\t,;]", line, maxsplit=column) if column else [line]
    return cells[column].strip() if column < len(cells) else ""


def _list_path_suffixes(path: str) -> list[str]:
    """Return a/b/c, b/c and c for the path a/b/c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def parse_labeled(value: str | Path | float | None, dataset: Dataset) -> LabeledSelection:
    if value is None:
        return None
    text = str(value)
    if re.fullmatch(r"-?\d+", text) and int(text) > 0:
        return int(text)
    if re.fullmatch(r"-?(\d*\.?\d*\d|\d+/[1-9]\d*)", text):
        if not 0 < Fraction(text) <= 1:
            raise UserError(f"--labeled takes a count from 1 or a fraction up to 1.0; got {text}.")
        return float(Fraction(text))
    for path in (Path(text).expanduser(), dataset.root / text):
        if path.is_file():
            return _read_names(path, dataset)
    raise UserError(
        f"--labeled {text} is not a count, a fraction, or a file in the working directory or "
        f"in {dataset.root}."
    )


def select_labeled(
    samples: Sequence[Sample], selection: LabeledSelection, in_order: bool
) -> list[Sample]:
    """Return the samples of `selection`. Subsets depend only on the names, and are nested."""
    if selection is None:
        return list(samples)
    if isinstance(selection, list):
        names = set(selection)
    else:
        count = selection if isinstance(selection, int) else max(1, round(selection * len(samples)))
        if count > len(samples):
            raise UserError(f"--labeled {count} exceeds the {len(samples)} training masks.")
        order = [sample.name for sample in samples]
        if not in_order:
            order.sort(key=partial(compute_fingerprint, "draw"))
        names = set(order[:count])
    return [sample for sample in samples if sample.name in names]


def _read_names(path: Path, dataset: Dataset) -> list[str]:
    index, trainable = NameIndex(dataset.examples), {example.name for example in dataset.train}
    names, problems = set(), []
    for line_number, line, matches in index.read_name_list(path):
        location = f"{path}, line {line_number}: {line!r}"
        if len(matches & trainable) == 1:
            names |= matches & trainable
        elif matches & trainable:
            problems.append(
                f"{location} matches {format_truncated_list(sorted(matches))}. Add its directory."
            )
        elif matches:
            problems.append(f"{location} is held out or has no mask. List training images only.")
        else:
            problems.append(f"{location} matches no image in {dataset.root}.")
    raise_errors(problems if problems or names else [f"--labeled {path} lists no images."])
    return sorted(names)
