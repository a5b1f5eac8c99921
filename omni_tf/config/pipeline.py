"""The resolved configuration of a training command. The pipeline reads this, and no options."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from omni_tf.config.base import Selection
from omni_tf.config.recipes import THESIS_KEPT_FRACTION
from omni_tf.config.settings import Settings, StudentSettings, Views
from omni_tf.runtime.messages import UserError


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """How one model trains. A student's control is derived from its student."""

    settings: Settings
    name: str | None = None  # None: the first free one of teacher, teacher2, student1, ...
    from_teacher: bool = False  # start from the weights of the previous stage
    # An explicit --batch-size or --steps is kept when the device runs out of memory.
    has_fixed_batch_size: bool = False
    has_fixed_steps: bool = False

    student: StudentSettings | None = None  # None: the model trains on labels alone
    views: Views = field(default_factory=Views)
    select: Selection = "none"
    keep: int | None = None  # None: the default of `select`

    def count_kept_images(self, available_count: int) -> int:
        """Return how many of the pseudo-labeled images the student trains on."""
        if self.select == "none":
            return available_count
        count = self.keep or max(1, round(THESIS_KEPT_FRACTION * available_count))
        if count > available_count:
            raise UserError(f"--keep {count} is more than the {available_count} unlabeled images.")
        return count

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))


@dataclass(frozen=True, kw_only=True)
class TrainingHooks:
    """What a training uses that no run stores: the caller's code, and optional logs."""

    loss: Any = None
    callbacks: Sequence[Any] = ()
    tensorboard: bool = False


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    """The stages in their order. `train` has only a teacher, and `distill` only students."""

    teacher: StageConfig | None = None
    students: Sequence[StageConfig] = ()  # a chain, in which each one teaches the next
    fine_tuning: StageConfig | None = None  # continues the last model with its encoder unfrozen
    fast: StageConfig | None = None  # a small student of the two best models
    seed_count: int = 1  # of the chain of students and their controls
    fine_tuning_seed_count: int = 1
    has_control: bool = False
    cross_validates: bool = True  # if the split has folds
    overwrite: bool = False
    beam: str | None = None  # options of Apache Beam, if it computes the pseudo-labels
    hooks: TrainingHooks = TrainingHooks()
    reported_models: Collection[Path] = ()  # finished by this command's previous phase

    @property
    def stages(self) -> list[StageConfig]:
        return list(filter(None, [self.teacher, *self.students, self.fine_tuning, self.fast]))

    @property
    def first_phase(self) -> Self:
        """Return the stages up to the first model to ship, without anything that compares it."""
        return replace(
            self,
            fine_tuning=None,
            fast=None,
            seed_count=1,
            has_control=False,
            cross_validates=False,
        )

    def with_seed(self, seed: int) -> Self:
        teacher, fine_tuning, fast, *students = (
            stage and stage.with_settings(seed=seed)
            for stage in (self.teacher, self.fine_tuning, self.fast, *self.students)
        )
        chain = list(filter(None, students))
        return replace(self, teacher=teacher, students=chain, fine_tuning=fine_tuning, fast=fast)
