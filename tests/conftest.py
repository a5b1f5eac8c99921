import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from omni_tf.report.console import open_console
from omni_tf.runtime.events import Observer, use_observer
from omni_tf.runtime.startup import enable_onednn, start_keras

# Test processes run in parallel; more threads than cores only slow them down.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
_compilation_cache = tempfile.TemporaryDirectory()
os.environ["OMNI_TF_CACHE"] = _compilation_cache.name
enable_onednn()  # as the command line does
start_keras()
gc.set_threshold(20_000)  # tracing makes many objects and little garbage

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_TF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("CITYSCAPES_DATASET", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_stack_trace():
    """TensorFlow would store and copy pytest's deep stack for every operation of every graph."""
    from tensorflow.python.util import tf_stack

    trace = tf_stack.extract_stack()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf_stack, "extract_stack", lambda stacklevel=1: trace)
        yield


@pytest.fixture(autouse=True)
def frozen_gc():
    """TensorFlow keeps much of each test alive, and every later collection would search it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def console_output():
    """Print log records and events, also where a test calls below the public API."""
    with open_console() as console, use_observer(Observer(console)):
        yield


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Rendering takes a second a command, so only the tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("omni_tf.report.figures._encode_png", lambda figure: b"")


@pytest.fixture
def data(tmp_path):
    from helpers import write_dataset

    return write_dataset(tmp_path / "data")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The directory of a `run` with the fake trainer. Tests that write use `copied_run`.

    Its class names and one file name are markup and formulas.
    """
    from fake_trainer import use_fake_trainer
    from helpers import FAST_OPTIONS, UNSAFE_NAMES, build_fake_network, write_dataset

    import omni_tf

    root = tmp_path_factory.mktemp("finished")
    data = write_dataset(root / "data", train=6, val=2, test=10, unlabeled=6)
    (data / "classes.txt").write_text("\n".join(UNSAFE_NAMES))
    (data / "unlabeled/18.png").rename(data / "unlabeled/<i>18.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omni_tf.training.networks.build_network", build_fake_network)
        use_fake_trainer(patch)
        omni_tf.run(run=root / "run", data=data, views=2, **FAST_OPTIONS)
    return root / "run"


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copied")


@pytest.fixture
def unoptimized_graphs():
    """For many short trainings, where optimizing each graph takes longer than running it."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture
def untraced():
    """For trainings of a single step, which is faster to execute than to trace."""
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    from helpers import write_tiny_encoder

    return write_tiny_encoder(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def tiny_encoder(monkeypatch, tiny_weights):
    """DINOv2 is a small random transformer, whose weights replace the download."""
    from helpers import use_tiny_encoder

    use_tiny_encoder(monkeypatch, tiny_weights)


@pytest.fixture
def tiny_frozen_network(monkeypatch, tmp_path_factory):
    """A tiny head on an encoder of one block, which loads much faster than with `tiny_encoder`."""
    from helpers import TINY_ENCODER, apply_tiny_head, use_tiny_encoder, write_tiny_encoder

    from omni_tf.models.heads import HEADS

    backbone = TINY_ENCODER._replace(shape=TINY_ENCODER.shape | {"depth": 1})
    monkeypatch.setitem(HEADS, "detail", apply_tiny_head)
    directory = write_tiny_encoder(tmp_path_factory.mktemp("weights"), backbone=backbone)
    use_tiny_encoder(monkeypatch, directory, backbone)
    return backbone


@pytest.fixture
def tiny_network(monkeypatch):
    """Commands build a network that traces in a fraction of the U-Net's time."""
    from helpers import build_fake_network

    monkeypatch.setattr("omni_tf.training.networks.build_network", build_fake_network)


@pytest.fixture
def fake_trainer(request, monkeypatch, tiny_network):
    """Commands train the tiny network or a head instantly. Returns the `TrainingLog`."""
    from fake_trainer import use_fake_trainer

    return use_fake_trainer(monkeypatch, bool(request.node.get_closest_marker("draws")))
