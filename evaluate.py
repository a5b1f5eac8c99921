"""The same as `omni-tf evaluate`."""

from omni_tf.cli import main

if __name__ == "__main__":
    main(command="evaluate")
