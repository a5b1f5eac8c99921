"""The history of a model's validations, as JSON, CSV and TensorBoard events."""

import time
from collections.abc import Mapping, Sequence

from omni_tf.runtime.files import remove_path, write_csv, write_json
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import FileLockedError, escape_surrogates
from omni_tf.storage import ModelDirectory

Row = Mapping[str, float]


def write_history(model: ModelDirectory, rows: Sequence[Row]) -> None:
    """Write history.json, which commands read, and history.csv unless it is locked."""
    write_json(model.path / "history.json", rows, durable=True)
    try:
        write_csv(model.path / "history.csv", rows)
    except FileLockedError:
        logger.warning(
            f"{model.path / 'history.csv'} is open in another program and was not updated."
        )


class TensorBoardWriter:
    """Writes an event file that starts with `history`, so that resuming duplicates no steps."""

    def __init__(self, model: ModelDirectory, history: Sequence[Row]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        for events in model.path.glob("tensorboard/events.*"):
            remove_path(events)
        path = model.path / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        path.parent.mkdir(exist_ok=True)
        # TensorBoard's EventFileWriter rejects a path that is not UTF-8.
        self.writer = RecordWriter(path.open("wb"))
        for row in history:
            self.write_row(row)

    def write_row(self, row: Row) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        for key in row.keys() - {"step"}:
            summary = scalar_pb(escape_surrogates(key).replace(" ", "/", 1), row[key])
            event = Event(wall_time=time.time(), step=int(row["step"]), summary=summary)
            self.writer.write(event.SerializeToString())
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
