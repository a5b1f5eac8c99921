from omni_tf.cli import main

main()
