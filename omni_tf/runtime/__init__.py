"""The backend, devices and hosts, start-up, signals, files and messages."""
