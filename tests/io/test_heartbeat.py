"""The lines that break a silence in the log."""

import logging
import threading

from vit_jax.io import heartbeat
from vit_jax.io.console import progress_bar


def test_a_silence_is_broken_with_the_progress_so_far(monkeypatch, caplog):
    monkeypatch.setattr(heartbeat, "LONGEST_SILENCE", 0.01)
    has_logged = threading.Event()
    monkeypatch.setattr(caplog.handler, "flush", has_logged.set)
    with caplog.at_level(logging.INFO, "vit_jax"), progress_bar("Training", 9, 3) as advance:
        advance()
        with heartbeat.breaking_silences():
            assert has_logged.wait(30)
    assert caplog.messages[0] == "Training: 4 of 9 batches."
