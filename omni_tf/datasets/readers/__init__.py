"""Readers that list each supported `--data` source as a `Dataset`."""
