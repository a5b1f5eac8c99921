"""The package's logger. Warnings are notes on the data or the machine; errors are raised."""

import logging

from omni_tf.runtime.messages import escape_surrogates


def _escape_record(record: logging.LogRecord) -> bool:
    """Escape file names that are not UTF-8, which would make a caller's handler fail."""
    record.msg, record.args = escape_surrogates(record.getMessage()), None
    return True


logger = logging.getLogger("omni_tf")
logger.addFilter(_escape_record)


def log_status(topic: str, text: str) -> None:
    """Log a line that describes `topic`, such as "device", "data" or a model's name."""
    logger.info(text, extra={"topic": topic})
