"""The Keras callbacks of a `Trainer`: its monitor of each step, and the caller's callbacks."""

import math
import time
from collections.abc import Callable, Sequence

import keras

from omni_tf.config.settings import Settings


class StepMonitor(keras.callbacks.Callback):
    """Observes one call of `fit`, and stops it when the loss is no longer finite.

    `before_step` gets the step's index in that call, and a function that makes the variables
    current. `after_step` gets the index and the mean loss, possibly on another thread.
    """

    async_safe = True  # so that reading the loss does not make the device wait

    def __init__(
        self,
        before_step: Callable[[int, Callable[[], object]], None],
        after_step: Callable[[int, float], None],
    ) -> None:
        super().__init__()
        self._before_step, self._after_step = before_step, after_step
        self._timestamps = [time.perf_counter()]
        self._is_finite = True

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        """Unlike the end of a batch, this is never called while another step runs."""
        if self._is_finite:
            # On JAX, reading `model` copies the state of training back into the variables.
            self._before_step(batch, lambda: self.model)

    def on_train_batch_end(self, batch: int, logs: dict[str, float]) -> None:
        self._timestamps.append(time.perf_counter())
        self._after_step(batch, float(logs["loss"]))
        if not math.isfinite(logs["loss"]):
            self._is_finite = False
            self._model.stop_training = True

    @property
    def step_milliseconds(self) -> float:
        """The mean duration of a step. The first may compile, so it counts only if it is alone."""
        timestamps = self._timestamps[1:] if len(self._timestamps) > 2 else self._timestamps
        return 1e3 * (max(timestamps) - min(timestamps)) / (len(timestamps) - 1)


class CustomCallbacks(keras.callbacks.CallbackList):
    """The caller's callbacks. Their `model` is `network`, and an epoch ends at each validation."""

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        network: keras.Model,
        settings: Settings,
    ) -> None:
        interval = settings.validation_interval
        epochs = -(-settings.steps // interval)
        super().__init__(list(callbacks), model=network, epochs=epochs, steps=interval, verbose=0)

    def build_step_forwarders(self) -> list[keras.callbacks.Callback]:
        """Return callbacks for `fit` that pass on its steps, but not its epochs."""
        forwarder = keras.callbacks.LambdaCallback(
            on_train_batch_begin=self.on_train_batch_begin,
            on_train_batch_end=self.on_train_batch_end,
        )
        return [forwarder] if self.callbacks else []
