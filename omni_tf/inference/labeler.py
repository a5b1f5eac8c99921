"""Writing the teachers' pseudo-labels to a student's label store, in resumable groups."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.dataset import Example
from omni_tf.datasets.samples import PseudoLabel, Sample
from omni_tf.inference.predictor import GROUP_SIZE, Predictor, build_predictor
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.events import track_progress
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.storage import ModelDirectory, RunDirectory
from omni_tf.tasks.catalog import get_task, parse_stored_classes
from omni_tf.tasks.store import LabelStore


class Labeler:
    """Built from the student's directory alone, so that any Beam worker can create one."""

    def __init__(self, student_directory: Path) -> None:
        self.run = RunDirectory(student_directory.parent)
        self.student = ModelDirectory(student_directory.name, student_directory)
        assert self.student.spec.distillation
        self.classes = parse_stored_classes(self.run.read_data_record())
        self.store = open_label_store(self.student, self.classes)
        self.views = self.student.spec.distillation.views

    @cached_property
    def predictor(self) -> Predictor:
        spec = self.student.spec
        teachers = self.run.list_finished_models(list(spec.teachers))
        precision = spec.settings.precision or get_device().precision
        return build_predictor(teachers, self.classes, precision=precision)

    def predict_labels(self, samples: Iterable[Sample]) -> Iterator[PseudoLabel]:
        is_soft = bool(self.store.student.temperature)
        return self.predictor.predict_pseudo_labels(samples, self.views, is_soft)

    def find_pending[Named: (Sample, Example)](self, samples: Sequence[Named]) -> list[Named]:
        """Return all samples of each group that lacks a label, so that its batches are the same."""
        pending_groups = set()
        for index, sample in enumerate(track_progress(samples, len(samples), "checking labels")):
            if index // GROUP_SIZE not in pending_groups and not self.store.has_label(sample.name):
                pending_groups.add(index // GROUP_SIZE)
        return [sample for n, sample in enumerate(samples) if n // GROUP_SIZE in pending_groups]

    def write_labels(self, samples: Iterable[Sample]) -> Iterator[None]:
        """Store a label for each sample, and yield after each."""
        return map_in_threads(self.store.write_label, self.predict_labels(samples))


def open_label_store(student: ModelDirectory, classes: ClassTable) -> LabelStore:
    assert student.spec.student
    return get_task(classes).open_store(student.pseudo_labels, student.spec.student)
