"""The command line with the tests' tiny network, for tests that need a separate process.

DEVICES splits TensorFlow's CPU into that many devices. DROPOUT=0 disables dropout.
TINY_WEIGHTS names the directory of a tiny encoder that replaces DINOv2.
"""

import os

if devices := int(os.environ.get("DEVICES", 0)):
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    import tensorflow as tf

    logical_devices = [tf.config.LogicalDeviceConfiguration()] * devices
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_devices
    )

from omni_tf.cli import main
from omni_tf.runtime.startup import enable_onednn, start_keras


def build_cli_network(*args):
    from helpers import build_fake_network

    network = build_fake_network(*args)
    if network.name != "dinov2":
        network.get_layer("dropout").rate = float(os.environ.get("DROPOUT", 0.1))
    return network


if __name__ == "__main__":
    enable_onednn()  # `main` would be too late, since TensorFlow is imported first here
    start_keras(is_training=True)
    from omni_tf.report import figures
    from omni_tf.training import networks

    networks.build_network = build_cli_network
    figures._encode_png = lambda figure: b""  # as `blank_figures` does
    if weights_directory := os.environ.get("TINY_WEIGHTS"):
        from helpers import use_tiny_encoder
        from pytest import MonkeyPatch

        use_tiny_encoder(MonkeyPatch(), weights_directory)
    main()
