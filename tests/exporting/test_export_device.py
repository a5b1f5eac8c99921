"""The device on which an export is verified, and the device placement in its graph."""

import pytest
import tensorflow as tf
from tensorflow.python.eager.context import context

import omni_tf
from omni_tf.inference import predictor
from omni_tf.models import feature_extraction


@pytest.mark.usefixtures("tiny_encoder", "fake_trainer")
def test_an_export_is_verified_on_the_cpu_and_pinned_to_no_device(data, tmp_path, monkeypatch):
    omni_tf.train(run=tmp_path / "run", data=data, frozen=True, steps=2, size="32x48")
    device_names = []

    def compile_with_recording(layer):
        return lambda *inputs: device_names.append(context().device_name) or layer(*inputs)

    for module in feature_extraction, predictor:
        monkeypatch.setattr(module, "compile_layer", compile_with_recording)
    path = omni_tf.export(run=tmp_path / "run", out=tmp_path / "exported")
    assert device_names and all(name.endswith("CPU:0") for name in device_names)
    graph = tf.saved_model.load(path).serve.concrete_functions[0].graph
    assert not any(operation.device for operation in graph.get_operations())
