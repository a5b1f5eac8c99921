"""The default listener: prints events and log records, with progress bars on a terminal."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from omni_tf.runtime import events
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import escape_surrogates, format_truncated_list

HEARTBEAT_SECONDS = 10


class Console(logging.Handler):
    """Call it with an event. As a logging handler it prints records in the same two columns."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, tqdm] = {}
        self._started_at = self._printed_at = time.monotonic()
        self._progress_text = ""  # since the last line

    def _print_line(self, topic: str, text: str) -> None:
        self._printed_at, self._progress_text = time.monotonic(), ""
        print_line(topic, text)

    @contextmanager
    def emit_heartbeats(self) -> Iterator[None]:
        """Print the progress whenever a log, which shows no bars, has been silent for long."""
        is_stopped = threading.Event()

        def print_heartbeats() -> None:
            while not is_stopped.wait(HEARTBEAT_SECONDS / 10):
                if time.monotonic() - self._printed_at > HEARTBEAT_SECONDS:
                    elapsed = tqdm.format_interval(time.monotonic() - self._started_at)
                    self._print_line("", self._progress_text or f"working, {elapsed} elapsed")

        thread = threading.Thread(target=print_heartbeats, daemon=True)
        if sys.stdout and not sys.stdout.isatty():
            thread.start()
        try:
            yield
        finally:
            is_stopped.set()
            if thread.is_alive():
                thread.join()

    def emit(self, record: logging.LogRecord) -> None:
        topic = "note" if record.levelno >= logging.WARNING else getattr(record, "topic", "")
        self._print_line(topic, record.getMessage())

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Progress(activity, 0, total):
                self._open_bar(activity, 0, total, leave=False, unit="image", delay=1)
            case events.TrainingStarted(model, step, total):
                if step:
                    self._print_line("", f"{model}: resuming after step {step:,}")
                self._open_bar(model, step, total, unit="step")
            case events.Progress(activity, completed, total):
                self._update_bar(activity, completed)
                self._progress_text = f"{activity}: {completed:,}/{total:,} images"
            case events.StepCompleted(model, step, total):
                self._update_bar(model, step)
                self._progress_text = f"{model}: {step:,}/{total:,} steps"
            case _:
                for topic, text in format_event(event):
                    self._print_line(topic, text)

    def _open_bar(self, name: str, completed: int, total: int, **style: object) -> None:
        if name in self._bars:
            self._bars.pop(name).close()
        if completed < total:
            self._bars[name] = tqdm(None, name, total, initial=completed, disable=None, **style)

    def _update_bar(self, name: str, completed: int) -> None:
        with tqdm.get_lock():  # Keras reports the end of a step from a worker thread
            if (bar := self._bars.get(name)) is not None:
                bar.update(completed - bar.n)
                if completed >= bar.total:
                    self._bars.pop(name).close()

    def close_bars(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()


@contextmanager
def open_console() -> Iterator[Console]:
    """Print the package's log records within the block, and yield the listener for its events."""
    console, previous = Console(), (logger.handlers, logger.level, logger.propagate)
    logger.handlers = [h for h in logger.handlers if not isinstance(h, Console)] + [console]
    logger.propagate = False
    logger.setLevel(logger.level or logging.INFO)
    try:
        yield console
    finally:
        console.close_bars()
        logger.handlers, level, logger.propagate = previous
        logger.setLevel(level)


def print_line(topic: str, text: str) -> None:
    """Print above any progress bar, with escapes for what stdout cannot encode."""
    line = escape_surrogates(f"{topic:<9} {text}" if topic else text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def format_event(event: events.Event) -> Iterator[tuple[str, str]]:
    """Yield the topic and text of each line that reports the event."""
    match event:
        case events.ScheduleChosen():
            yield "time", _format_schedule(event)
        case events.FoldStarted(index, fold_count, held_out_count):
            yield "fold", f"{index + 1} of {fold_count}, without {held_out_count} labeled images"
        case events.ValidationCompleted():
            yield "", _format_validation(event)
        case events.ModelFinished(model, path, split, score, score_name, min_area):
            result = f"{score_name} {100 * (score or 0):.1f}"
            texts = {
                None: f"is in {path}",
                "val": f"best val {result}, in {path}",
                "fold": f"{result} on this fold",
            }
            yield model, texts.get(split, f"out-of-fold {result}")
            if min_area:
                yield model, f"drops objects under {min_area:,} pixels, which raises that score"
        case events.RunReady(directory, has_report=True):
            yield "ready", f"the model and its report are in {directory}. You can stop with Ctrl-C"
            yield "ready", "what follows compares it with other models, and suggests what to label"
        case events.RunReady(directory):
            yield "ready", f"`omni-tf predict --run {directory}` works now; training continues"
        case events.OutputWritten(path, description):
            yield "wrote", f"{path}: {description}" if description else str(path)


def _format_schedule(event: events.ScheduleChosen) -> str:
    duration = format_duration(event.seconds)
    if event.scope == "fast":
        return f"--fast adds about {duration} to that"
    if event.is_restored:
        return f"using the stored schedule, about {duration} in all"
    line = f"about {duration} for all phases"
    if (model_duration := format_duration(event.model_seconds)) != duration and event.model_seconds:
        line = f"about {model_duration} until the model is ready, and {duration} for all phases"
    if event.seed_count > 1:
        line += f", with {event.seed_count} seeds for the student and its control"
    if event.fine_tuning_steps:
        line += f", with {event.fine_tuning_steps:,} steps of fine-tuning the encoder"
    return line


def _format_validation(event: events.ValidationCompleted) -> str:
    row = event.metrics
    line = f"{event.model}: step {row['step']:,.0f}/{event.total_steps:,}  loss {row['loss']:.3f}  "
    if event.score_key in row:
        score = 100 * row[event.score_key]
        line += f"val loss {row['val_loss']:.3f}  val {event.score_name} {score:.1f}  "
    remaining_seconds = (event.total_steps - row["step"]) * row["step_ms"] / 1e3
    line += f"{tqdm.format_interval(remaining_seconds)} left"
    if event.has_online_labels:
        line += f"  kept {row['kept']:.0%}"
        if dropped := [
            key[5:] for key, kept in row.items() if key.startswith("kept ") and not kept
        ]:
            line += f", none of {format_truncated_list(dropped, 3)}"
    return line


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    if seconds < 600:
        return f"{round(seconds / 30) / 2:g} minutes"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
