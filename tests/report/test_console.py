"""What the console prints to a log."""

import time

import omni_tf
from omni_tf.runtime import events


def test_a_log_shows_progress_while_a_command_emits_no_events(monkeypatch, capsys):
    monkeypatch.setattr("omni_tf.report.console.HEARTBEAT_SECONDS", 0.05)

    def wait_for_heartbeats(options):
        output, deadline = "", time.monotonic() + 60
        while "encoding: 2/9 images" not in output or "working, " not in output:
            assert time.monotonic() < deadline, output
            if "encoding" not in output:
                events.emit_event(events.Progress("encoding", 2, 9))
            time.sleep(0.01)
            output += capsys.readouterr().out
        return {"output": output}

    monkeypatch.setattr("omni_tf.api._call_implementation", wait_for_heartbeats)
    assert "elapsed" in omni_tf.evaluate()["output"]
