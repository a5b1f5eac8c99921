"""The spec of a model: everything that determines its weights, as stored in config.json."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypedDict

from omni_tf.config import Selection
from omni_tf.config.settings import Levels, Settings, StudentSettings, Views
from omni_tf.runtime.files import compute_fingerprint, convert_lists_to_tuples


class WeightsSource(TypedDict):
    """The model whose weights initialize a training."""

    name: str
    digest: str


@dataclass(frozen=True)
class Control:
    """The values in which a control differs from its student, besides having no unlabeled data."""

    steps: int
    start: WeightsSource | None


@dataclass(frozen=True)
class Distillation:
    """A student's teachers, its unlabeled images, and how it uses their pseudo-labels."""

    round: int  # the student's position in a chain of students, starting at 1
    teachers: dict[str, str]  # their digests, by name
    student: StudentSettings
    views: Views
    select: Selection
    keep: int
    unlabeled: str  # a digest of the images and their partial masks
    pool: int | None  # the number of images, if they are a subset of the available ones
    control: Control

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        nested_fields: dict[str, Any] = {
            "student": StudentSettings(**convert_lists_to_tuples(stored["student"])),
            "views": Views(**convert_lists_to_tuples(stored["views"])),
            "control": Control(**stored["control"]),
        }
        return cls(**stored | nested_fields)


@dataclass(frozen=True)
class ModelSpec:
    """The identity of a model. Two commands with equal specs request the same model."""

    role: str
    settings: Settings
    distillation: Distillation | None = None
    start: WeightsSource | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = convert_lists_to_tuples(stored["settings"])
        fields["levels"] = Levels.from_json(fields["levels"])
        distillation = stored["distillation"] and Distillation.from_json(stored["distillation"])
        return cls(stored["role"], Settings(**fields), distillation, stored["start"])

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @property
    def student(self) -> StudentSettings | None:
        return self.distillation.student if self.distillation else None

    @property
    def round(self) -> int:
        """Return a student's position in its chain, or 0 for other roles."""
        return self.distillation.round if self.distillation else 0

    @property
    def teachers(self) -> dict[str, str]:
        """Return the teachers' digests by name."""
        return self.distillation.teachers if self.distillation else {}

    @property
    def label_store_name(self) -> str:
        """Return a directory name derived from all inputs of a student's stored pseudo-labels."""
        stored = self.to_json()["distillation"]
        teachers, views, images = (stored[key] for key in ("teachers", "views", "unlabeled"))
        digest = compute_fingerprint(teachers, views, images, self.settings.precision)
        return f"{next(iter(teachers))}-{digest}"

    @property
    def control(self) -> "ModelSpec":
        """Return the spec of a student's control, which takes the steps of the entire chain."""
        assert self.distillation
        control = self.distillation.control
        settings = replace(self.settings, steps=control.steps)
        return ModelSpec("control", settings, start=control.start)

    @property
    def seed_invariant_key(self) -> str:
        """Return a fingerprint that is equal for all seed repeats of a model."""
        spec = replace(self, settings=replace(self.settings, seed=0)).to_json()
        if self.round > 1:  # each repeat has a different teacher in later rounds
            spec["start"] = spec["distillation"]["teachers"] = None
            spec["distillation"]["control"]["start"] = None
        return compute_fingerprint(spec)
