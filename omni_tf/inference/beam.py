"""Pseudo-labeling with Apache Beam. All workers need the run and the images at the same paths."""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.utils.shared import Shared

from omni_tf.datasets.dataset import Example
from omni_tf.datasets.samples import Sample
from omni_tf.runtime.cancellation import cancel_on_signals
from omni_tf.runtime.events import get_observer
from omni_tf.runtime.files import read_json, remove_path, write_json
from omni_tf.runtime.logs import logger
from omni_tf.runtime.messages import UserError
from omni_tf.runtime.parallel import map_in_threads
from omni_tf.runtime.startup import start_keras

SHARD_DIRECTORY = ".shards"
MAX_GROUPS_PER_SHARD = 16
MAX_ATTEMPTS = 4
WORKER_LOST_STATUS = 75


def label_with_beam(
    student_directory: Path, samples: Sequence[Sample], group_size: int, beam_args: str
) -> None:
    """Write the pseudo-labels of `samples`, which consist of complete groups of `group_size`."""
    student_directory = student_directory.absolute()
    _write_shards(student_directory / SHARD_DIRECTORY, samples, group_size)
    # A subprocess can be terminated when a local runner has lost a worker.
    program = f"import sys, {__name__} as this; this.run_pipeline(*sys.argv[1:])"
    command = [sys.executable, "-c", program, str(student_directory), *shlex.split(beam_args)]
    for _ in range(MAX_ATTEMPTS):
        status = _run_subprocess(command)
        if status != WORKER_LOST_STATUS:
            break
        logger.warning("A Beam worker died. The labels so far are kept.")
    if status:
        raise UserError(
            "The Beam pipeline failed, as shown above. Check --beam. Its finished labels are "
            "kept, so repeating the command resumes from there."
        )
    remove_path(student_directory / SHARD_DIRECTORY)


def _write_shards(directory: Path, samples: Sequence[Sample], group_size: int) -> None:
    """Write each shard's names and paths to a file, since the pipeline carries only file paths."""
    remove_path(directory)
    group_count = 1 + len(samples) // (MAX_GROUPS_PER_SHARD * group_size)
    shard_size = group_size * min(MAX_GROUPS_PER_SHARD, group_count)
    for start in range(0, len(samples), shard_size):
        shard = samples[start : start + shard_size]
        write_json(directory / f"{start}.json", [(s.name, str(s.example.image)) for s in shard])


def _run_subprocess(command: Sequence[str]) -> int:
    cancellation = get_observer().cancellation
    with cancel_on_signals(cancellation), subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                cancellation.raise_if_cancelled("The pseudo-labels so far are saved.")
                time.sleep(0.1)
        finally:
            process.terminate()
    return process.returncode


def run_pipeline(student_directory: str, *beam_args: str) -> None:
    def exit_worker(hook_args: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(hook_args)
        os._exit(WORKER_LOST_STATUS)

    # Cluster runners replace a dead worker. The local one would wait for it forever.
    threading.excepthook = exit_worker
    shards = sorted(map(str, Path(student_directory, SHARD_DIRECTORY).glob("[0-9]*.json")))
    with beam.Pipeline(options=PipelineOptions(list(beam_args))) as pipeline:
        _ = pipeline | beam.Create(shards) | beam.ParDo(LabelShard(student_directory))


class LabelShard(beam.DoFn):
    """Labels one shard. It is idempotent, also on two identical workers at once."""

    def __init__(self, student_directory: str) -> None:
        self.student_directory, self.shared_handle = student_directory, Shared()

    def setup(self) -> None:
        start_keras()  # before the labeler imports Keras
        from omni_tf.inference.labeler import Labeler

        # One model for all of a worker's threads and bundles.
        self.labeler = self.shared_handle.acquire(lambda: Labeler(Path(self.student_directory)))

    def process(self, shard: str) -> Iterator[str]:
        examples = [Example(name, Path(path)) for name, path in read_json(Path(shard))]
        resolution = self.labeler.predictor.resolution
        samples = map_in_threads(
            lambda example: Sample.from_example(example, resolution),
            self.labeler.find_pending(examples),
        )
        for _ in self.labeler.write_labels(samples):
            pass
        yield shard
