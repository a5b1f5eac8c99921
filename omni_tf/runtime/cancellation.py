"""Cooperative cancellation: a token that long loops poll, and signals that set it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

CANCEL_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Cancelled(KeyboardInterrupt):
    """Raised where work stops after a cancellation. The message says what has been saved."""

    def __init__(self, message: str = "", signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class CancellationToken:
    """Call `cancel` from any thread; the work raises `Cancelled` before its next step or image."""

    def __init__(self) -> None:
        self._signal_number: int | None = None

    @property
    def is_cancelled(self) -> bool:
        return self._signal_number is not None

    def cancel(self, signal_number: int = signal.SIGINT) -> None:
        self._signal_number = signal_number

    def raise_if_cancelled(self, message: str = "") -> None:
        if self._signal_number is not None:
            raise Cancelled(message, self._signal_number)


@contextmanager
def cancel_on_signals(token: CancellationToken) -> Iterator[None]:
    """Let SIGINT and SIGTERM cancel `token` within the block. A second signal raises at once."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread receives signals
        return

    def handle_signal(signal_number: int, stack_frame: object) -> None:
        token.raise_if_cancelled()
        token.cancel(signal_number)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in CANCEL_SIGNALS}
    try:
        yield
        token.raise_if_cancelled()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
