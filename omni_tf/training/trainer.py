"""`Trainer`: one network, compiled once, that trains on samples and reads and writes no files."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from omni_tf.config.settings import Settings, StudentSettings
from omni_tf.datasets.samples import Sample
from omni_tf.datasets.weak_labels import MASK
from omni_tf.models.feature_extraction import FeatureSource, build_memory_features
from omni_tf.models.optimized.rewrites import copy_weights
from omni_tf.runtime import events
from omni_tf.runtime.backend import get_device
from omni_tf.runtime.distributed import Cluster, get_cluster
from omni_tf.runtime.messages import UserError
from omni_tf.storage.checkpoints import Checkpoint
from omni_tf.storage.layout import COLLAPSED_KEY
from omni_tf.tasks.task import average_defined_values, compute_ratios
from omni_tf.training.callbacks import CustomCallbacks, StepMonitor
from omni_tf.training.input_pipeline import (
    BatchFunction,
    TrainingData,
    build_input_pipeline,
    build_training_batches,
    build_validation_batches,
)
from omni_tf.training.networks import get_trainable_model
from omni_tf.training.objective import build_objective

CHECKPOINT_INTERVAL_SECONDS = 600


class NonFiniteLossError(UserError):
    """Training diverged. The trainer's best weights are from before that."""


class Trainer:
    """Trains `network` for `settings.steps` steps, in as many calls of `train` as needed.

    The batch of a step depends only on the samples, `seed` and the step. `network` itself changes
    only in `export_network` and for `callbacks`. A frozen encoder's features come from `features`,
    or else are kept in memory. Events go to `observer`, whose token also cancels training.
    Training stops early at a validation score below `min_score`.
    """

    def __init__(
        self,
        network: keras.Model,
        data: TrainingData,
        settings: Settings,
        student: StudentSettings | None = None,
        *,
        name: str = "model",
        seed: int = 0,
        loss: Any = None,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        features: FeatureSource | None = None,
        is_distributed: bool = False,
        observer: events.Observer | None = None,
        min_score: float = 0,
    ) -> None:
        precision = settings.precision or get_device().precision
        self.network, self.data, self.name = network, data, name
        self.settings, self.student = replace(settings, precision=precision), student
        self.observer = observer or events.get_observer()
        self.step, self.min_score = 0, min_score
        self.history: list[dict[str, float]] = []  # a row for each validation
        self._best_weights: list[np.ndarray] = []
        self._seed, self._callbacks = seed, CustomCallbacks(callbacks, network, settings)
        self._features = None
        if settings.frozen:
            self._features = features or build_memory_features(network, precision)

        self._cluster, self._device_count = Cluster(), 1
        if is_distributed:
            self._cluster = get_cluster()
            sub_batch_sizes = settings.get_sub_batch_sizes(student)
            self._device_count = self._cluster.choose_device_count(sub_batch_sizes)
        self._get_batch = self._build_batches()
        with events.use_observer(self.observer):
            self._validation_batches = build_validation_batches(
                data.val, self.settings, self._features, self._device_count, self._cluster.shard
            )
        with self._cluster.create_scope(self._device_count):
            self.objective = build_objective(network, data.classes, self.settings, student, seed)
        self.objective.codec.custom_loss = loss
        network.stop_training = False

    @property
    def is_finished(self) -> bool:
        """Whether all steps are taken, or a callback or a collapse has stopped training."""
        return self.step >= self.settings.steps or self.network.stop_training or self.has_collapsed

    @property
    def has_collapsed(self) -> bool:
        return bool(self.history) and COLLAPSED_KEY in self.history[-1]

    def add_annotations(self, samples: Iterable[Sample]) -> None:
        """Train on these labeled samples from the next step on, in place of any of their names."""
        labeled = {sample.name: sample for sample in (*self.data.labeled, *samples)}
        self.data = replace(self.data, labeled=list(labeled.values()))
        self._get_batch = self._build_batches()

    def train(
        self,
        step_count: int | None = None,
        save_checkpoint: Callable[[Checkpoint], None] | None = None,
    ) -> None:
        """Take `step_count` more steps, or all that remain.

        `save_checkpoint` is called at each validation, at intervals, and before `Cancelled` is
        raised. After that, training can continue with a new `observer`.
        """
        total_steps, interval = self.settings.steps, self.settings.validation_interval
        last_step = total_steps if step_count is None else min(self.step + step_count, total_steps)
        self.observer.listener(events.TrainingStarted(self.name, self.step, total_steps))
        self._callbacks.on_train_begin()
        with self._cluster.create_scope(self._device_count):
            while self.step < last_step and not self.is_finished:
                next_validation = min((self.step // interval + 1) * interval, total_steps)
                self._callbacks.on_epoch_begin(len(self.history))
                steps = range(self.step, min(next_validation, last_step))
                row = self._fit_steps(steps, save_checkpoint)
                if steps.stop == next_validation:
                    row = self._validate_row(row)
                self._require_finite_loss(row, steps)
                self.step = steps.stop
                if steps.stop == next_validation:
                    self._record_validation(row, save_checkpoint)
                self._raise_if_cancelled(is_saved=bool(save_checkpoint))
        self._callbacks.on_train_end()

    def export_network(self, use_best: bool = True) -> keras.Model:
        """Return `network` with the weights that were best on val, or else the current ones."""
        # The chief alone exports, and assigning a replicated variable would wait for all hosts.
        weights = self._best_weights if use_best and self.history else None
        target = get_trainable_model(self.network, self.settings)
        copy_weights(self.objective.evaluation_model, target, weights)
        return self.network

    def get_checkpoint(self) -> Checkpoint:
        variables = {key: variable.numpy() for key, variable in self._get_variables().items()}
        return Checkpoint(self.step, list(self.history), self._best_weights, variables)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.step, self.history = checkpoint.step, list(checkpoint.history)
        self._best_weights = checkpoint.best_weights
        with self._cluster.create_scope(self._device_count):
            for key, variable in self._get_variables().items():
                # Only float16 has a loss scale, and a checkpoint may be of another precision.
                if key in checkpoint.variables or not key.startswith("scale"):
                    variable.assign(checkpoint.variables[key])

    def _get_variables(self) -> dict[str, keras.Variable]:
        wrapper = self.objective.optimizer
        optimizer: keras.Optimizer = getattr(wrapper, "inner_optimizer", wrapper)
        # Unlike `weights`, `variables` includes the state of dropout's random numbers.
        components = self.objective.network, self.objective.average, optimizer
        state = [variable for item in components if item for variable in item.variables]
        loss_scale = wrapper.variables[: -len(optimizer.variables)]
        return {f"state{index}": variable for index, variable in enumerate(state)} | {
            f"scale{index}": variable for index, variable in enumerate(loss_scale)
        }

    def _build_batches(self) -> BatchFunction:
        arguments = self.settings, self.student, self._seed, self._features, self._cluster.shard
        with events.use_observer(self.observer):
            return build_training_batches(self.data, *arguments)

    def _fit_steps(
        self, steps: range, save_checkpoint: Callable[[Checkpoint], None] | None
    ) -> dict[str, float]:
        """Take these steps, and return their row of the history without validation."""
        saved_at = time.monotonic()

        def start_step(index: int, sync_variables: Callable[[], object]) -> None:
            nonlocal saved_at
            if index == len(steps):  # JAX begins another step before its generator is exhausted
                return
            self.step = steps[index]
            is_overdue = time.monotonic() - saved_at > CHECKPOINT_INTERVAL_SECONDS
            # Another host must not leave a collective step; it stops when the chief does.
            if self._cluster.is_chief and (is_overdue or self.observer.cancellation.is_cancelled):
                sync_variables()
                if save_checkpoint:
                    save_checkpoint(self.get_checkpoint())
                saved_at = time.monotonic()
                self._raise_if_cancelled(is_saved=bool(save_checkpoint))

        def report_step(index: int, loss: float) -> None:
            step, total_steps = steps[index] + 1, self.settings.steps
            self.observer.listener(events.StepCompleted(self.name, step, total_steps, loss))

        monitor = StepMonitor(start_step, report_step)
        logs = self.objective.fit(
            build_input_pipeline(self._get_batch, steps),
            callbacks=[monitor, *self._callbacks.build_step_forwarders()],
            shuffle=False,
            verbose=0,
        )
        row = {"step": steps.stop, "loss": logs.history["loss"][0]}
        row["step_ms"] = monitor.step_milliseconds
        if steps.start < self.settings.count_semi_supervised_steps(self.student):
            row |= compute_class_fractions(self.objective.kept.counts, self.data.classes.names)
        return row

    def _validate_row(self, row: dict[str, float]) -> dict[str, float]:
        """Return `row` with the loss and the score on val, if there are val samples."""
        batches = self._validation_batches
        if not batches.tiles:
            return row
        inputs = build_input_pipeline(batches, range(len(batches)))
        val_loss = self.objective.evaluate(inputs, verbose=0, return_dict=True)["loss"]
        score = average_defined_values(compute_ratios(*self.objective.score.counts))
        results = {"val_loss": val_loss, self.settings.metric.val_key: score}
        return {"step": row["step"], "loss": row["loss"]} | results | row

    def _require_finite_loss(self, row: dict[str, float], steps: range) -> None:
        if not math.isfinite(row["loss"] + row.get("val_loss", 0)):
            raise NonFiniteLossError(
                f"The loss became NaN or infinite between steps {steps.start + 1:,} and "
                f"{steps.stop:,}. Lower --learning-rate, or use --precision float32."
            )

    def _record_validation(
        self, row: dict[str, float], save_checkpoint: Callable[[Checkpoint], None] | None
    ) -> None:
        # Validation counts only the pixels of one known class, which a partial mask has few of.
        is_sparse = all(s.ground_truth and s.ground_truth.kind != MASK for s in self.data.val)
        metric = self.settings.metric.for_labels(is_sparse)
        key = metric.val_key
        if row.get(key, math.inf) < self.min_score:
            row[COLLAPSED_KEY] = 1
        # Sparse labels saturate early and lie off the edges, so they cannot rank checkpoints.
        prefers_last = key not in row or (is_sparse and COLLAPSED_KEY not in row)
        if prefers_last or all(row[key] > previous[key] for previous in self.history):
            self._best_weights = self.objective.evaluation_model.get_weights()
        self.history.append(row)
        if save_checkpoint:
            save_checkpoint(self.get_checkpoint())
        is_online = bool(self.student and self.student.is_online and "kept" in row)
        self.observer.listener(
            events.ValidationCompleted(
                self.name, self.settings.steps, row, key, metric.title, is_online
            )
        )
        if self._callbacks.callbacks:
            self.export_network(use_best=False)
            self._callbacks.on_epoch_end(len(self.history) - 1, dict(row))

    def _raise_if_cancelled(self, is_saved: bool) -> None:
        message = f"Saved the state after step {self.step:,}." if is_saved else ""
        self.observer.cancellation.raise_if_cancelled(message)


def compute_class_fractions(counts: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Return each class's fraction of the pseudo-labels, and the fraction of it that was kept."""
    predicted, kept = counts
    fractions = {"kept": kept.sum() / max(predicted.sum(), 1)}
    for name, class_predicted, class_kept in zip(names, predicted, kept, strict=True):
        fractions[f"predicted {name}"] = class_predicted / max(predicted.sum(), 1)
        fractions[f"kept {name}"] = class_kept / max(class_predicted, 1)
    return fractions
