"""Resolve `--data` sources, and select the reader for each."""

import os
import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from omni_tf.datasets import cityscapes
from omni_tf.datasets.class_mapping import (
    MAPPING_FILE,
    build_union,
    describe_background,
    read_class_mapping,
)
from omni_tf.datasets.dataset import Dataset, list_unlabeled_examples, resolve_path_case
from omni_tf.datasets.decoding.cache import get_file_signature, require_space
from omni_tf.datasets.readers import cityscapes_files
from omni_tf.datasets.readers.annotation_tables import apply_annotation_tables, read_image_directory
from omni_tf.datasets.readers.annotation_tools import read_tool_files
from omni_tf.datasets.readers.arrays import read_array_directory
from omni_tf.datasets.readers.coco import read_coco
from omni_tf.datasets.readers.coco_keypoints import read_coco_keypoints
from omni_tf.datasets.readers.demo.directories import DEMOS, ensure_demo_directory
from omni_tf.datasets.readers.directory import read_directory
from omni_tf.datasets.readers.layouts import CVAT
from omni_tf.datasets.readers.lsp import read_lsp
from omni_tf.datasets.readers.pairing import read_pairs, read_patterns, resolve_patterns
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.datasets.readers.split_lists import apply_split_lists
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.datasets.readers.tfds_export import ensure_cityscapes_directory, ensure_tfds_directory
from omni_tf.datasets.readers.unannotated import find_blank_masks, resolve_unannotated
from omni_tf.datasets.readers.unsupported import describe_unknown_format, detect_unsupported_format
from omni_tf.datasets.readers.voc_xml import read_voc_xml
from omni_tf.runtime.files import ZIP_ERRORS, compute_fingerprint, ensure_cached_directory
from omni_tf.runtime.messages import UserError, format_truncated_list

DEMO, CITYSCAPES, TFDS = "demo", "cityscapes", "tfds:"
DEFAULT_OPTIONS = SourceOptions()
Patterns = Sequence[Sequence[str]] | None  # the glob patterns of --images, then of --masks


def get_default_source() -> str:
    return CITYSCAPES if os.environ.get(cityscapes_files.ENVIRONMENT_VARIABLE) else DEMO


def open_with_patterns(
    sources: Sequence[str | Path],
    images: Sequence[str | Path],
    masks: Sequence[str | Path],
    source_options: SourceOptions,
) -> Dataset:
    """Open `sources`, pairing the first one's files by the --images and --masks patterns."""
    source, directory = _resolve_source(sources[0], source_options) if sources else (None, None)
    root, patterns = resolve_patterns(directory, [images, masks])
    return open_datasets([source or root, *sources[1:]], source_options, patterns)


def open_datasets(
    sources: Sequence[str | Path] | None,
    source_options: SourceOptions = DEFAULT_OPTIONS,
    patterns: Patterns = None,
) -> Dataset:
    """Open `sources` as one dataset with the union of their classes.

    Example names from the sources after the first get the prefix `dataN/`.
    """
    first, *others = sources or [get_default_source()]
    datasets = [open_dataset(first, source_options, patterns)]
    datasets += [open_dataset(source, source_options) for source in others]
    combined = replace(datasets[0], train=[], val=[], test=[], unlabeled=[], sources=[])
    for dataset in datasets:
        _validate_source(dataset, combined)
        combined.sources += dataset.sources
    tables = [dataset.classes for dataset in datasets]
    if all(table.matches_by_name for table in tables) and not source_options.ignores_weak_labels:
        combined.classes = build_union(tables)
        notes = [note for table in tables for note in describe_background(table, combined.classes)]
        combined.notes = combined.notes + notes
    for number, dataset in enumerate(datasets, 1):
        prefix, is_converted = f"data{number}/" * (number > 1), dataset.classes != combined.classes
        for role in "train", "val", "test", "unlabeled":
            getattr(combined, role).extend(
                replace(example, name=prefix + example.name, source_classes=dataset.classes)
                if prefix or is_converted
                else example
                for example in getattr(dataset, role)
            )
        if prefix:
            combined.problems += dataset.problems
            combined.notes += dataset.notes
    return combined


def _validate_source(dataset: Dataset, combined: Dataset) -> None:
    if dataset.source in combined.sources:
        raise UserError(f"--data lists {dataset.source} twice.")
    by_name = combined.classes.matches_by_name and dataset.classes.matches_by_name
    if not by_name and combined.classes.to_json() != dataset.classes.to_json():
        actual, expected = (format_truncated_list(d.classes.names) for d in (dataset, combined))
        raise UserError(
            f"{dataset.source} labels {actual}, but {combined.source} labels {expected}. "
            "Pose datasets need the same joints, in the same order."
        )


def _resolve_source(source: str | Path, source_options: SourceOptions) -> tuple[str | Path, Path]:
    """Return the source as a run stores it, and the directory that contains its files."""
    if source in DEMOS:
        directory = ensure_demo_directory(str(source))
    elif source == CITYSCAPES:
        reduced_config = "512x256_nearest" if source_options.thesis else "512x256"
        directory = ensure_cityscapes_directory(
            "full" if source_options.full_size else reduced_config
        )
    elif isinstance(source, str) and source.startswith(TFDS):
        directory = ensure_tfds_directory(source.removeprefix(TFDS))
    else:
        source = Path(source).expanduser().resolve()
        is_zip = source.suffix.lower() == ".zip" and source.is_file()
        directory = _extract_zip(source) if is_zip else source
    if not directory.is_dir():
        raise UserError(f"--data {source} is not a directory or a zip file.")
    return source, directory


def open_dataset(
    source: str | Path, source_options: SourceOptions = DEFAULT_OPTIONS, patterns: Patterns = None
) -> Dataset:
    """Open one source, with its `unlabeled` directory and its split lists."""
    source, directory = _resolve_source(source, source_options)
    if patterns:
        dataset = read_patterns(directory, patterns)
    elif array_dataset := read_array_directory(directory):
        return replace(array_dataset, sources=[str(source)])
    else:
        dataset = _detect_dataset(directory, source, source_options)
    dataset.sources = [str(source)]
    if unlabeled_directory := resolve_path_case(dataset.root, "unlabeled"):
        listed_images = {example.image for example in dataset.examples}
        examples = list_unlabeled_examples(unlabeled_directory, unlabeled_directory.name)
        dataset.unlabeled += [example for example in examples if example.image not in listed_images]
    if dataset.classes.matches_by_name and not source_options.ignores_weak_labels:
        apply_annotation_tables(dataset)
        if mapping_path := resolve_path_case(dataset.root, MAPPING_FILE):
            dataset.classes.mapping = read_class_mapping(mapping_path, dataset.classes)
    if not dataset.is_cityscapes:
        apply_split_lists(dataset)
    if dataset.is_cityscapes and source_options.thesis:
        train, dataset.val, test = cityscapes.build_thesis_split(dataset.labeled_examples)
        dataset.train, dataset.test = train, test + dataset.test
        dataset.classes = cityscapes.build_class_table(background=True)
    dataset.classes.is_exhaustive = source_options.ignores_weak_labels or dataset.is_cityscapes
    return dataset


def _extract_zip(file: Path) -> Path:
    def extract_archive(directory: Path) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                extracted_bytes = sum(entry.file_size for entry in archive.infolist())
                require_space(extracted_bytes, f"unzip {file} yourself")
                for entry in archive.infolist():  # some Windows programs write backslashes
                    entry.filename = entry.filename.replace("\\", "/")
                    archive.extract(entry, directory)
        except ZIP_ERRORS as error:
            raise UserError(
                f"{file} cannot be unzipped ({error}). Copy it again, or pass a directory."
            ) from error

    return ensure_cached_directory(
        f"zip-{compute_fingerprint(file)}", [get_file_signature(file), "slashes"], extract_archive
    )


def _detect_dataset(directory: Path, source: object, options: SourceOptions) -> Dataset:
    """Return the dataset from a known layout, a tool's format or name pairing, in that order."""
    roots, unpaired = [directory], None
    for _ in range(2):  # archives may have wrapper directories, such as VOCdevkit/VOC2012
        children = [path for path in roots[-1].glob("[!._]*") if path.is_dir()]
        roots += children if len(children) == 1 else []
    for root in roots:
        try:
            dataset = read_directory(root)
        except UserError:
            # Next to shape annotations, classes.txt may omit the background.
            if resolve_path_case(root, "masks") or not (
                detected := read_coco(root, options)
                or read_tool_files(root, options)
                or read_voc_xml(root, options)
            ):
                raise
            return detected
        if dataset and dataset.labeled_examples:
            if dataset.layout == CVAT.name and resolve_path_case(root, "ImageSets"):
                resolve_unannotated(dataset, find_blank_masks(dataset), options.unannotated)
            return dataset
        # A class list also occurs next to COCO files.
        if detected := read_lsp(root) or read_coco_keypoints(root) or read_coco(root, options):
            return detected
        if unpaired := dataset:
            break
    root = next((path for path in roots if not _is_wrapper_directory(path)), roots[-1])
    if not detect_unsupported_format(root, names_only=True):
        if detected := read_tool_files(root, options) or read_pairs(root, directory):
            return detected
        has_masks = unpaired and unpaired.problems
        if not has_masks and (
            detected := read_voc_xml(root, options) or read_image_directory(root)
        ):
            return detected
        if unpaired and unpaired.problems and not detect_unsupported_format(root):
            return unpaired
    raise UserError(describe_unknown_format(root, source))


def _is_wrapper_directory(directory: Path) -> bool:
    """Return whether `directory` contains only one non-split subdirectory and documentation."""
    children = [
        path for path in directory.glob("[!._]*") if not re.match("(?i)readme|licen", path.name)
    ]
    return (
        len(children) == 1
        and children[0].is_dir()
        and not infer_role(children[0].name, allow_extra_words=True)
    )
