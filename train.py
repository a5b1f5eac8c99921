"""The same as `omni-tf train`."""

from omni_tf.cli import main

if __name__ == "__main__":
    main(command="train")
