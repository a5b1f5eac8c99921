"""The private names of Keras that training relies on. A test fails when one changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_settings

from omni_tf.training.optimizers import Adam, build_optimizer


def test_keras_sums_gradients_in_the_overridden_method(monkeypatch):
    monkeypatch.setattr(Adam, "_all_reduce_sum_gradients", lambda *_: pytest.fail("Called."))
    with pytest.raises(pytest.fail.Exception):
        Adam().apply_gradients([(tf.ones(2), keras.Variable(np.ones(2, "f")))])


def test_the_fused_adam_finds_the_moments_of_each_variable():
    fused = build_optimizer(make_settings(schedule="constant", weight_decay=0, learning_rate=0.1))
    results = []
    for optimizer in fused, keras.optimizers.Adam(0.1):
        variables = [keras.Variable(np.ones(2, "f")) for _ in range(2)]
        for gradients in np.random.default_rng(0).normal(size=(3, 2, 2)).astype("f"):
            optimizer.apply_gradients(zip(map(tf.constant, gradients), variables, strict=True))
        results.append([variable.numpy() for variable in optimizer.variables[2:] + variables])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_callback_reaches_its_model_without_fetching_the_state():
    callback, model = keras.callbacks.Callback(), keras.Sequential()
    callback.set_model(model)
    assert callback._model is model
