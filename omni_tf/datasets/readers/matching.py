"""Match masks to images by file name and path, independently of directory naming."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from glob import escape
from itertools import takewhile
from typing import NamedTuple

from omni_tf.datasets.dataset import split_suffix
from omni_tf.datasets.readers.split_names import infer_role

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "raw", "rgb", "photo", "photos"}
MAX_CANDIDATES = 200  # images with the same key that are compared for a mask
# Where a stem may be split: before a word, or before nnU-Net's _0000.
SUFFIX_BOUNDARY = re.compile(r"[-_. (]+(?=\d*[^\W\d_])|(?<=\d)(?=[^\W\d_])|_0000$")
# The minus sign of `img_-20.5` stays with its number.
PREFIX_BOUNDARY = re.compile(r"(?<=[^\W\d_])(?:[-_. ]+?(?=-\d|[^-_. ])|(?=\d))")
# A number that is not part of a word such as `wgs84`, with its sign, axis and hemisphere.
COORDINATE = re.compile(
    r"(?<![^\W_])(?P<axis>[xyzrcnsew]|row|col|lat|lon)?(?P<sign>(?:(?<![^\W_])|(?<=[a-z]))-)?"
    r"0*(?P<number>\d+(?:\.\d+)?+[nsew]?)(?![^\W_])"
)

KeyFunction = Callable[[str], Iterable[str]]

MAX_SUGGESTIONS = 5

Pair = tuple[str, str]  # an image and a mask, relative to the same directory
IMAGE, MASK = 0, 1


def get_directory(name: str) -> str:
    return name.rpartition("/")[0]


def get_stem(name: str) -> str:
    return split_suffix(name.rpartition("/")[2])[0]


@lru_cache(1024)
def extract_words(text: str) -> frozenset[str]:
    """Return the lowercase words and numbers in `text`."""
    return frozenset(
        word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", text)
    )


def _get_full_names(name: str) -> list[str]:
    return [get_stem(name), "".join(split_suffix(name.rpartition("/")[2]))]


def _strip_suffixes(stem: str) -> list[str]:
    ends = [boundary.start() for boundary in SUFFIX_BOUNDARY.finditer(stem)]
    return [stem[:end] for end in reversed(ends) if end]


def _strip_prefixes(stem: str) -> list[str]:
    boundaries = (
        boundary
        for boundary in PREFIX_BOUNDARY.finditer(stem)
        if not re.search(r"\d", stem[: boundary.start()])
    )
    return [stem[boundary.end() :] for boundary in boundaries if stem[boundary.end() :]]


def list_shortened_stems(name: str) -> list[str]:
    """Return the stem without words at its end or at its start, longest first."""
    return [*_strip_suffixes(get_stem(name)), *_strip_prefixes(get_stem(name))]


def _extract_base_stems(name: str) -> list[str]:
    """Return the stem without words at either end, as `07` of `img_07_left` and `mask7`."""
    starts = [get_stem(name), *_strip_prefixes(get_stem(name))]
    base_stems = [base_stem for start in starts for base_stem in (start, *_strip_suffixes(start))]
    base_stems = [
        re.sub(r"(?<!\d)(?<!\d\.)0+(?=\d)", "", base_stem)
        for base_stem in base_stems
        if not extract_words(base_stem) <= IMAGE_WORDS
    ]
    return sorted(dict.fromkeys(base_stems), key=len, reverse=True)


def _extract_coordinates(name: str) -> list[str]:
    """Return all numbers of the stem as one key, as `-20.1 33.6` of `sat5_wgs84_-20.1_33.6`."""
    key = " ".join(map("".join, COORDINATE.findall(get_stem(name))))
    return [key] if key else []


def _extract_trailing_coordinates(name: str) -> list[str]:
    """Return the coordinate key and its suffixes of two or more numbers, to skip a year prefix."""
    numbers = "".join(_extract_coordinates(name)).split()
    starts = range(max(len(numbers) - 1, bool(numbers)))
    return [" ".join(numbers[start:]) for start in starts]


def _strip_trailing_number(name: str) -> list[str]:
    return re.findall(r"(.+)[-_. ]\d+$", get_stem(name))


def _list_directory_names(name: str) -> list[str]:
    return split_suffix(f"{get_directory(name)}.")[0].split("/")[::-1]


def _get_directory_key(name: str) -> list[str]:
    return [get_directory(name)]


def _get_ancestor_keys(name: str) -> list[str]:
    return [get_directory(name), get_directory(get_directory(name))]


class Rule(NamedTuple):
    image_keys: KeyFunction
    mask_keys: KeyFunction
    allows_instance_masks: bool = False  # whether an image may have one mask per object


# Each mask directory uses the first rule that matches at least half of its masks.
RULES = (
    Rule(_get_full_names, _get_full_names),
    Rule(_get_full_names, list_shortened_stems),
    Rule(list_shortened_stems, _get_full_names),
    Rule(_get_full_names, _list_directory_names, allows_instance_masks=True),
    Rule(_get_full_names, _strip_trailing_number, allows_instance_masks=True),
    Rule(_extract_base_stems, _extract_base_stems),
    Rule(_extract_trailing_coordinates, _extract_coordinates),
    Rule(_extract_coordinates, _extract_trailing_coordinates),
    Rule(_get_directory_key, _get_ancestor_keys),
)


class Match(NamedTuple):
    mask: str
    images: list[str]  # the equally good best matches
    alternatives: list[str]  # similar candidates with the same key, such as overlays
    is_instance_mask: bool


def match_masks(images: Sequence[str], masks: Sequence[str]) -> Iterator[list[Match]]:
    """Yield the matches of each mask directory. All names are relative paths."""
    image_counts = Counter(map(get_directory, images))

    @cache
    def build_index(rule: Rule) -> dict[str, dict[tuple[str, str], list[str]]]:
        """Return the images by key, then by search scope."""
        images_by_key: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for image in images:
            if rule is not RULES[-1] or image_counts[get_directory(image)] == 1:
                for key in rule.image_keys(image):
                    for scope in _list_search_scopes(get_directory(image)):
                        images_by_key[key][scope].append(image)
        return images_by_key

    def match_mask(mask: str, rule: Rule) -> Match:
        index, scopes = build_index(rule), _list_search_scopes(get_directory(mask))
        by_scope = next((index[key] for key in rule.mask_keys(mask) if key in index), {})
        candidates = next((by_scope[scope] for scope in scopes if scope in by_scope), [])
        scored = [(image, _score_similarity(image, mask)) for image in candidates[:MAX_CANDIDATES]]
        max_score = max((score for _, score in scored), default=())
        best = [image for image, score in scored if score == max_score]
        alternatives = [image for image, score in scored if score[:2] == max_score[:2]]
        if len(candidates) > MAX_CANDIDATES:
            best = candidates
        return Match(mask, best, alternatives, rule.allows_instance_masks)

    directories = defaultdict(list)
    for mask in masks:
        directories[get_directory(mask)].append(mask)
    for directory_masks in directories.values():
        attempts = []
        for rule in RULES:
            attempts.append([match_mask(mask, rule) for mask in directory_masks])
            if 2 * _count_matched(attempts[-1]) >= len(directory_masks):
                break
        yield max(attempts, key=_count_matched)


def _count_matched(matches: Sequence[Match]) -> int:
    return sum(bool(match.images) for match in matches)


@lru_cache(1024)
def _list_search_scopes(directory: str) -> list[tuple[str, str]]:
    """Return (ancestor, basename of `directory`) and (ancestor, ""), nearest ancestor first."""
    parts = directory.split("/") if directory else []
    ancestors = ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
    basenames = dict.fromkeys([*parts[-1:], ""])
    return [(ancestor, basename) for ancestor in ancestors for basename in basenames]


def _score_similarity(image: str, mask: str) -> tuple[bool, int, bool]:
    """Return a sort key: same split, count of common directory words, has one of IMAGE_WORDS."""
    image_directory, mask_directory = get_directory(image), get_directory(mask)
    image_words = extract_words(image_directory) | extract_words(get_stem(image))
    return (
        _get_directory_role(image_directory) == _get_directory_role(mask_directory),
        len(extract_words(image_directory) & extract_words(mask_directory)),
        not image_words.isdisjoint(IMAGE_WORDS),
    )


@lru_cache(1024)
def _get_directory_role(directory: str) -> str | None:
    return infer_role(directory, allow_extra_words=True)


def format_pattern_flags(
    pairs: Iterable[Pair], pair_index: int, images: Sequence[str], path_prefix: str
) -> str:
    """Return one line of --images and --masks flags for each group of `pairs`.

    Pairs are grouped by the words that only the path at `pair_index` (IMAGE or MASK) contains.
    `path_prefix` is prepended to the patterns.
    """

    def group_by_difference(
        members: Iterable[Pair], find_difference: Callable[[str, str], Hashable]
    ) -> list[list[Pair]]:
        by_difference = defaultdict(list)
        for pair in members:
            by_difference[find_difference(pair[pair_index], pair[1 - pair_index])].append(pair)
        return list(by_difference.values())

    groups = []
    for group in group_by_difference(pairs, _find_extra_words):
        is_unambiguous = len({pair[1 - pair_index] for pair in group}) == len(group)
        groups += [group] if is_unambiguous else group_by_difference(group, _find_extra_numbers)
    lines = []
    for group in sorted(sorted(groups), key=len, reverse=True)[:MAX_SUGGESTIONS]:
        paired, masks = zip(*group, strict=True)
        directories = {*map(get_directory, paired)}
        if pair_index == MASK and directories.isdisjoint(map(get_directory, masks)):
            paired = tuple(image for image in images if get_directory(image) in directories)
        image_glob, mask_glob = _build_glob(paired, path_prefix), _build_glob(masks, path_prefix)
        lines.append(f'  --images "{image_glob}" --masks "{mask_glob}"')
    return "\n".join(dict.fromkeys(lines))


def _find_extra_words(name: str, counterpart: str) -> frozenset[str]:
    words = extract_words(name) - extract_words(counterpart)
    return frozenset(word for word in words if not (word.isdigit() or infer_role(word)))


def _find_extra_numbers(name: str, counterpart: str) -> frozenset[int]:
    numbers, other_numbers = (
        Counter(map(int, re.findall(r"\d+", path))) for path in (name, counterpart)
    )
    return frozenset(numbers - other_numbers)


def _build_glob(names: Sequence[str], path_prefix: str) -> str:
    """Return a glob pattern that matches all `names`, with `*` wherever they differ."""
    paths = [f"{path_prefix}{name}".split("/") for name in names]
    if len({*map(len, paths)}) > 1:
        return f"**/{_build_glob_segment([path[-1] for path in paths])}"
    return "/".join(map(_build_glob_segment, zip(*paths, strict=True)))


def _build_glob_segment(names: Sequence[str]) -> str:
    if len({*names}) == 1:
        return escape(names[0])
    prefix = _find_common_prefix(names)
    suffix = _find_common_prefix([name[len(prefix) :][::-1] for name in names])[::-1]
    prefix = re.sub(r"\d.*|(?<![^-_. ])[^-_. ]$", "", prefix)
    suffix = re.sub(r"^[^-_. ]*", "", suffix)
    return f"{escape(prefix)}*{escape(suffix)}"


def _find_common_prefix(names: Sequence[str]) -> str:
    columns = map(set, zip(*names, strict=False))
    return "".join(column.pop() for column in takewhile(lambda column: len(column) == 1, columns))
