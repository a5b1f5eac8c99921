"""Reading saved masks for evaluation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from omni_tf.datasets.classes import VOID
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.images import DECODING_ERRORS, open_image
from omni_tf.datasets.external_masks import (
    PREDICTION_MANIFEST,
    find_prediction_files,
    load_predicted_masks,
    read_manifest,
)
from omni_tf.datasets.samples import Mask, Prediction, Sample
from omni_tf.runtime.messages import UserError, format_truncated_list
from omni_tf.runtime.parallel import map_in_threads


def read_saved_predictions(
    directory: Path, dataset: Dataset, samples: Sequence[Sample]
) -> Iterator[Prediction]:
    if not (manifest := read_manifest(directory)):
        masks = load_predicted_masks(directory, dataset, samples)
        pairs = zip(samples, masks, strict=True)
        return map_in_threads(lambda pair: _convert_external_mask(*pair, dataset), pairs)
    files = find_prediction_files(directory, dataset, samples)
    class_indices = dataset.classes.find_indices(names := manifest["classes"])
    if unknown := [name for name, index in zip(names, class_indices, strict=True) if index is None]:
        listed_names = format_truncated_list(unknown)
        raise UserError(f"{directory} has the class {listed_names}, which {dataset.source} lacks.")
    lookup_table = np.array(class_indices + [VOID] * (256 - len(class_indices)), np.uint8)

    def read_prediction(sample: Sample) -> Prediction:
        palette_indices = _read_palette_indices(sample, files[sample.name])
        return _build_prediction(sample, lookup_table[palette_indices])

    return map_in_threads(read_prediction, samples)


def _read_palette_indices(sample: Sample, file: Path) -> np.ndarray:
    try:
        with open_image(file) as image:
            if image.mode != "P" or image.size[::-1] != sample.size:
                raise ValueError(f"it is no longer a palette mask of the size of {sample.name}")
            return np.asarray(image)
    except DECODING_ERRORS as error:
        raise UserError(
            f"{file} cannot be read: {error}. Delete {PREDICTION_MANIFEST} to read edited masks "
            "by color."
        ) from error


def _convert_external_mask(sample: Sample, mask: Mask, dataset: Dataset) -> Prediction:
    labels = mask.read_full_size()
    if not dataset.is_cityscapes:
        return _build_prediction(sample, labels)
    to_class = np.array([dataset.classes.by_value.get(v, VOID) for v in range(256)], np.uint8)
    return _build_prediction(sample, to_class[labels])._replace(label_ids=labels)


def _build_prediction(sample: Sample, labels: np.ndarray) -> Prediction:
    assert sample.ground_truth
    ground_truth = sample.ground_truth.resolve_sets(sample.ground_truth.read_full_size(), labels)
    correct_count = np.count_nonzero((labels == ground_truth) & (ground_truth != VOID))
    return Prediction(sample, labels, ground_truth, float(correct_count))
