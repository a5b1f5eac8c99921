"""Gradients and dropout on TensorFlow's replicas. Logical devices need a fresh process."""

from helpers import TINY_CLI, block_modules, run_python

REPLICAS_SCRIPT = """
import tiny_cli, keras, numpy as np, tensorflow as tf
from helpers import make_settings
from omni_tf.models.optimized.rewrites import optimize_for_training
from omni_tf.runtime.distributed import get_cluster
from omni_tf.training.optimizers import build_optimizer

def apply_two_steps(replica_gradients, **settings):
    with get_cluster().create_scope(len(replica_gradients)):
        variable = keras.Variable(np.ones(2, "f"), name="kernel")
        optimizer = build_optimizer(make_settings(learning_rate=0.1, **settings))
        optimizer.build([variable])
        strategy = tf.distribute.get_strategy()

    def apply_gradient():
        replica_index = tf.distribute.get_replica_context().replica_id_in_sync_group
        gradient = tf.constant(replica_gradients)[replica_index]
        optimizer.apply_gradients([(optimizer.scale_loss(gradient), variable)])

    run_step = tf.function(lambda: strategy.run(apply_gradient), autograph=False)
    run_step(), run_step()
    return variable.numpy()

for value, settings in [
    (40.0, {"optimizer": "sgd"}),
    (1.0, {}),
    (1.0, {"precision": "mixed_float16"}),
    (np.inf, {"precision": "mixed_float16"}),
]:
    expected = apply_two_steps([[value + 1, -1.0]], **settings)
    actual = apply_two_steps([[1.0, 2.0], [value, -3.0]], **settings)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert (expected == 1).all() == np.isinf(value)

images = keras.Input((8, 8, 1))
outputs = keras.Sequential([keras.layers.Dropout(0.5)])(images)
with get_cluster().create_scope(2):
    network = optimize_for_training(keras.Model(images, outputs), "float32", ())
    strategy = tf.distribute.get_strategy()
draw_masks = tf.function(
    lambda: strategy.run(lambda: network(tf.ones((1, 8, 8, 1)), training=True)), autograph=False
)
masks = [mask.numpy().tobytes() for _ in range(2) for mask in draw_masks().values]
assert len(set(masks)) == 4, "Two replicas or steps have the same dropout mask."
"""


def test_replicas_apply_the_global_gradient_and_draw_different_dropout_masks(tmp_path):
    environment = {"DEVICES": "2", "PYTHONPATH": block_modules(tmp_path / "blocked", "jax")}
    result = run_python("-c", REPLICAS_SCRIPT, cwd=TINY_CLI.parent, **environment)
    assert result.returncode == 0, result.stderr
