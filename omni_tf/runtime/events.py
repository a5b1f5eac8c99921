"""Progress events, and the listener and cancellation token of the running command.

Events hold plain values, so a listener can print them, plot them or send them elsewhere.
Human-readable diagnostics go to `runtime.logs`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from omni_tf.runtime.cancellation import CancellationToken


@dataclass(frozen=True)
class Progress:
    """`completed` of `total` images have passed through `activity`, such as "encoding"."""

    activity: str
    completed: int
    total: int


@dataclass(frozen=True)
class ScheduleChosen:
    """`run` has fixed its schedule. `seconds` is the estimated duration of `scope`."""

    scope: str  # "run", or "fast" for the model that --fast adds
    seconds: float
    seed_count: int
    fine_tuning_steps: int
    is_restored: bool
    model_seconds: float = 0  # until the first report


@dataclass(frozen=True)
class FoldStarted:
    """The models that follow belong to this fold of cross-validation, counted from 0."""

    index: int
    fold_count: int
    held_out_count: int


@dataclass(frozen=True)
class TrainingStarted:
    """A model starts training, or resumes after `step`."""

    model: str
    step: int
    total_steps: int


@dataclass(frozen=True)
class StepCompleted:
    """A training step has ended. `loss` is the mean since the last validation."""

    model: str
    step: int
    total_steps: int
    loss: float


@dataclass(frozen=True)
class ValidationCompleted:
    """`metrics` is the new row of the history. Without val images it lacks `score_key`."""

    model: str
    total_steps: int
    metrics: Mapping[str, float]
    score_key: str
    score_name: str
    has_online_labels: bool


@dataclass(frozen=True)
class ModelFinished:
    """A model is saved at `path`. `split` names the images on which `score` was computed."""

    model: str
    path: Path
    split: str | None  # "val", "fold" or "cross-validation"
    score: float | None
    score_name: str
    min_area: int


@dataclass(frozen=True)
class RunReady:
    """The run has a model to predict with, while training continues."""

    run_directory: Path
    has_report: bool = False  # if so, the run is complete even if it is cancelled now


@dataclass(frozen=True)
class OutputWritten:
    """A result has been saved."""

    path: Path
    description: str


Event = (
    Progress
    | ScheduleChosen
    | FoldStarted
    | TrainingStarted
    | StepCompleted
    | ValidationCompleted
    | ModelFinished
    | RunReady
    | OutputWritten
)
Listener = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the default listener."""


@dataclass(frozen=True)
class Observer:
    """The listener that receives a command's events, and the token that cancels it."""

    listener: Listener = ignore_event
    cancellation: CancellationToken = field(default_factory=CancellationToken)


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def get_observer() -> Observer:
    return _observer.get() or Observer()


@contextmanager
def use_observer(observer: Observer) -> Iterator[None]:
    """Route the events of this thread to `observer` within the block."""
    reset_token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(reset_token)


def emit_event(event: Event) -> None:
    get_observer().listener(event)


def track_progress[Item](
    items: Iterable[Item], total: int, activity: str, cancel_message: str | None = ""
) -> Iterator[Item]:
    """Yield `items`, with a `Progress` event and a check for cancellation between them.

    With `cancel_message=None` the caller polls the token itself. A generator is closed on an
    error, so that its threads end before the caller removes the directory that they write to.
    """
    observer = get_observer()
    with closing(items) if isinstance(items, Generator) else nullcontext():
        observer.listener(Progress(activity, 0, total))
        for completed, item in enumerate(items, 1):
            observer.listener(Progress(activity, completed, total))
            yield item
            if cancel_message is not None:
                observer.cancellation.raise_if_cancelled(cancel_message)
