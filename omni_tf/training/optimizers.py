"""The optimizer, its schedule, and the moving average of the weights."""

from collections.abc import Iterable
from typing import Any

import keras
from keras import ops

from omni_tf.config.settings import PRETRAINED_PREFIX, Settings
from omni_tf.runtime.backend import Tensor, get_backend_name
from omni_tf.runtime.distributed import compute_global_sum

WARM_UP_FRACTION = 0.05
SGD_MOMENTUM, SGD_CLIP_NORM = 0.9, 5.0


class _AllReduceMixin:
    """Sums the replicas' gradients before clipping and the overflow check; Keras sums after."""

    def apply_gradients(self, pairs: Iterable[tuple[Tensor, Any]]) -> Any:
        gradients, variables = zip(*pairs, strict=True)
        summed = zip(compute_global_sum(gradients), variables, strict=True)
        return super().apply_gradients(summed)  # type: ignore[misc]

    def _all_reduce_sum_gradients(self, pairs: Any) -> Any:
        return pairs


class _PerVariableMixin(_AllReduceMixin):
    """Adds weight decay for kernels, and scales the learning rate of pretrained weights.

    Keras's built-in decay evaluates the schedule once per variable, which slows down tracing.
    """

    decay, encoder_rate = 0.0, 1.0

    def build(self: Any, variables: list[Any]) -> None:
        indexed = list(enumerate(variables))
        self.encoder_indices = frozenset(n for n, v in indexed if PRETRAINED_PREFIX in v.path)
        self.decayed_indices = frozenset(n for n, v in indexed if v.name == "kernel")
        super().build(variables)  # type: ignore[misc]

    def update_step(self: Any, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        if index in self.encoder_indices:
            learning_rate = self.encoder_rate * learning_rate
        if self.decay and index in self.decayed_indices:
            self.assign_sub(variable, variable * (self.decay * learning_rate))
        super().update_step(gradient, variable, learning_rate)  # type: ignore[misc]


class _FusedAdam(keras.optimizers.Adam):
    """Adam as one fused TensorFlow op; Keras's formula takes a dozen passes over the weights."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        import tensorflow as tf

        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, "float32")
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].handle,
            v=self._velocities[index].handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=learning_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )


class Adam(_PerVariableMixin, keras.optimizers.Adam):
    pass


class FusedAdam(_PerVariableMixin, _FusedAdam):
    pass


class SGD(_PerVariableMixin, keras.optimizers.SGD):
    pass


class LossScale(_AllReduceMixin, keras.optimizers.LossScaleOptimizer):
    pass


def build_optimizer(settings: Settings) -> keras.Optimizer:
    rate = settings.learning_rate
    if settings.schedule == "cosine":
        warm_up_steps = int(WARM_UP_FRACTION * settings.steps)
        initial_rate = rate / (warm_up_steps + 1)
        rate = keras.optimizers.schedules.CosineDecay(
            initial_rate,
            settings.steps - warm_up_steps,
            warmup_target=rate,
            warmup_steps=warm_up_steps,
        )
    if settings.optimizer == "sgd":
        optimizer = SGD(rate, SGD_MOMENTUM, nesterov=True, global_clipnorm=SGD_CLIP_NORM)
    else:
        optimizer = (FusedAdam if get_backend_name() == "tensorflow" else Adam)(rate)
    optimizer.decay, optimizer.encoder_rate = settings.weight_decay, settings.encoder_rate
    return LossScale(optimizer) if settings.precision == "mixed_float16" else optimizer


class MovingAverage(keras.Layer):
    """Keeps an exponential moving average of the weights in `ema_model`, and predicts with it."""

    def __init__(self, ema_model: keras.Model, decay: float) -> None:
        super().__init__(dtype="float32")
        ema_model.trainable = False
        self.ema_model, self.decay = ema_model, decay
        self.updates = self.add_weight((), "zeros", trainable=False, name="updates")
        self.built = True

    def update_weights(self, network: keras.Model) -> None:
        # The decay ramps up, or the initial weights would persist for hundreds of steps.
        update_rate = 1 - ops.minimum(self.decay, (1 + self.updates) / (10 + self.updates))
        for layer, source in zip(self.ema_model.layers, network.layers, strict=True):
            for average, weight in zip(layer.weights, source.weights, strict=True):
                average.assign(ops.stop_gradient(average + update_rate * (weight - average)))
        self.updates.assign(self.updates + 1)

    def call(self, inputs: Tensor) -> Tensor:
        return self.ema_model(inputs, training=False)
