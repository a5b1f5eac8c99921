"""From samples to the batches of training and validation, prepared ahead of the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from keras import tree

from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.label_sets import LabelSets
from omni_tf.datasets.samples import Sample
from omni_tf.models.feature_extraction import FeatureSource
from omni_tf.runtime.backend import get_backend_name
from omni_tf.runtime.parallel import CPU_COUNT, map_in_threads
from omni_tf.tasks.catalog import build_codec
from omni_tf.training.batches import Batch, Shard, TrainingBatches, ValidationBatches
from omni_tf.training.feature_batches import CropBatches, EncodedValidation, FullImageBatches

LOADER_THREADS = min(max(3, CPU_COUNT // 2), 8)

BatchFunction = Callable[[int], Batch]  # of the step


@dataclass(frozen=True)
class TrainingData:
    """The samples that a model trains on and is validated on."""

    classes: ClassTable
    labeled: Sequence[Sample]
    pseudo_labeled: Sequence[Sample] = ()
    val: Sequence[Sample] = ()


def build_training_batches(
    data: TrainingData,
    settings: Settings,
    student: StudentSettings | None,
    seed: int,
    features: FeatureSource | None = None,
    shard: Shard = (0, 1),
) -> BatchFunction:
    """Return the batch of each step. With `features`, the frozen encoder runs now."""
    labeled, pseudo = (
        _add_missing_label_sets(s, data.classes) for s in (data.labeled, data.pseudo_labeled)
    )
    if not features:
        return TrainingBatches(labeled, pseudo, settings, seed, student, shard)
    sampler = CropBatches if settings.uses_training_crops else FullImageBatches
    codec = build_codec(data.classes, settings)
    return sampler(features, labeled, pseudo, codec, seed, student, shard)


def _add_missing_label_sets(samples: Sequence[Sample], classes: ClassTable) -> Sequence[Sample]:
    """Give all samples label sets if any has them, since all batches need the same arrays."""
    if not any(sample.labels and sample.labels.get_label_sets for sample in samples):
        return samples
    get_identity = cache(LabelSets(len(classes)).build_table)
    return [
        replace(sample, labels=replace(sample.labels, get_label_sets=get_identity))
        if sample.labels and not sample.labels.get_label_sets
        else sample
        for sample in samples
    ]


def build_validation_batches(
    samples: Sequence[Sample],
    settings: Settings,
    features: FeatureSource | None,
    device_count: int,
    shard: Shard,
) -> ValidationBatches:
    if features:
        return EncodedValidation(features, samples, settings, device_count, shard)
    return ValidationBatches(samples, settings, device_count, shard)


def build_input_pipeline(get_batch: BatchFunction, steps: range) -> Any:
    """Return the batches of `steps` in order, in the form that the backend's `fit` takes."""
    if get_backend_name() != "tensorflow":
        return ((batch,) for batch in map_in_threads(get_batch, steps, LOADER_THREADS))

    import tensorflow as tf

    first_batch = get_batch(steps.start)
    arrays = tree.flatten(first_batch)

    def load_batch(step: Any) -> tuple[Batch]:
        types = [array.dtype for array in arrays]
        tensors = tf.numpy_function(lambda n: tree.flatten(get_batch(int(n))), [step], types, False)
        shaped = [tf.ensure_shape(t, a.shape) for t, a in zip(tensors, arrays, strict=True)]
        return (tree.pack_sequence_as(first_batch, shaped),)

    options = tf.data.Options()
    # There is nothing to tune, and the end of `fit` can wait a minute for the tuner's thread.
    options.autotune.enabled = False
    dataset = tf.data.Dataset.range(steps.start, steps.stop).with_options(options)
    loader = tf.autograph.experimental.do_not_convert(load_batch)
    return dataset.map(loader, LOADER_THREADS).prefetch(2)
