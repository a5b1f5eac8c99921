"""The cancellation token, and the signals that set it."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_tf.runtime.cancellation import (
    CANCEL_SIGNALS,
    CancellationToken,
    Cancelled,
    cancel_on_signals,
)
from omni_tf.runtime.events import Observer, Progress, track_progress, use_observer
from omni_tf.runtime.parallel import map_in_threads


def test_a_token_raises_only_after_it_is_cancelled():
    token = CancellationToken()
    token.raise_if_cancelled()
    assert not token.is_cancelled
    token.cancel()
    with pytest.raises(KeyboardInterrupt, match="Saved") as raised:
        token.raise_if_cancelled("Saved.")
    assert token.is_cancelled and raised.value.exit_code == 130


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_is_deferred_to_the_end_of_the_block(number, exit_code):
    token, original_handlers = CancellationToken(), list(map(signal.getsignal, CANCEL_SIGNALS))
    with pytest.raises(Cancelled) as raised, cancel_on_signals(token):
        signal.raise_signal(number)
        was_deferred = token.is_cancelled
    assert was_deferred and raised.value.exit_code == exit_code
    assert list(map(signal.getsignal, CANCEL_SIGNALS)) == original_handlers


def test_a_second_signal_raises_immediately():
    signal_count = 0
    with pytest.raises(Cancelled), cancel_on_signals(CancellationToken()):
        while signal_count < 3:
            signal_count += 1
            signal.raise_signal(signal.SIGINT)
    assert signal_count == 2


def test_another_thread_installs_no_handler():
    def get_handler_in_block():
        with cancel_on_signals(CancellationToken()):
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler_in_block).result() == signal.getsignal(signal.SIGINT)


def test_a_tracked_loop_finishes_its_current_item_and_then_stops():
    received, token, processed = [], CancellationToken(), []
    with use_observer(Observer(received.append, token)), pytest.raises(Cancelled, match="Saved"):
        for item in track_progress("abc", 3, "encoding", "Saved."):
            token.cancel()
            processed.append(item)
    assert processed == ["a"]
    assert received == [Progress("encoding", 0, 3), Progress("encoding", 1, 3)]


def test_no_thread_of_a_tracked_loop_outlives_its_cancellation():
    token, running = CancellationToken(), set()

    def process_item(item):
        running.add(item)
        time.sleep(0.1 * item)
        running.remove(item)

    token.cancel()
    results = map_in_threads(process_item, range(9), 2)
    with use_observer(Observer(lambda event: None, token)), pytest.raises(Cancelled):
        list(track_progress(results, 9, "rasterizing masks"))
    assert not running
