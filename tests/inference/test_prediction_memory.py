"""The batch size of prediction, and halving it when the device runs out of memory."""

import pytest
from config_helpers import H100, SMALL_GPU, T4
from fake_gpu import raise_oom_error
from helpers import build_tiny_network, load_split, make_class_table, make_settings, write_dataset

from omni_tf.config.settings import Views
from omni_tf.inference import predictor
from omni_tf.inference.predictor import Predictor
from omni_tf.runtime.backend import Device
from omni_tf.runtime.messages import UserError
from omni_tf.tasks.segmentation.codec import MaskCodec


def test_the_default_batch_size_depends_on_the_device_memory(monkeypatch):
    codec = MaskCodec(make_class_table(20), make_settings(size=(256, 512), width=64))

    def get_batch_size(device):
        monkeypatch.setattr(predictor, "get_device", lambda: device)
        return Predictor([None], codec, precision=device.precision)._get_batch_size(Views(6))

    assert [get_batch_size(device) for device in (Device(), SMALL_GPU, T4, H100)] == [1, 1, 4, 8]


@pytest.fixture
def predict_with_limit(tmp_path, monkeypatch):
    """Return a function that predicts on a device that, after two batches, fits `max_tiles`."""
    samples = load_split(write_dataset(tmp_path / "data", train=9, val=1)).labeled
    network = build_tiny_network(3)
    codec = MaskCodec(make_class_table(), make_settings(crop=(32, 32)))

    def predict(max_tiles, method, views, samples=samples):
        batch_sizes = []

        def compile_with_limit(layer):
            def call_layer(images, *inputs):
                batch_sizes.append(len(images))
                if len(batch_sizes) > 2 and len(images) > max_tiles:
                    raise_oom_error()
                return layer(images, *inputs)

            return call_layer

        monkeypatch.setattr(predictor, "compile_layer", compile_with_limit)
        return list(method(Predictor([network], codec, 5), samples, views))

    return predict


@pytest.mark.parametrize("method", [Predictor.predict_pseudo_labels, Predictor.iter_predictions])
def test_prediction_halves_its_batch_size_and_loses_no_tile(method, predict_with_limit, capsys):
    unlimited, limited = (predict_with_limit(max_tiles, method, Views(2)) for max_tiles in (5, 1))
    assert len(limited) == 9 and "continuing with batch_size=1" in capsys.readouterr().out
    for expected, actual in zip(unlimited, limited, strict=True):
        assert actual.sample.name == expected.sample.name
        assert (actual[1] == expected[1]).mean() > 0.999


def test_prediction_fails_at_batch_size_1_or_if_the_host_runs_out_of_memory(predict_with_limit):
    with pytest.raises(UserError, match=r"batch_size=1, .* Try --views 3"):
        predict_with_limit(0, Predictor.predict_pseudo_labels, Views(6))
    with pytest.raises(UserError, match="CPU ran out of memory"):
        predict_with_limit(5, Predictor.iter_predictions, Views(), map(bytearray, [2**60]))
