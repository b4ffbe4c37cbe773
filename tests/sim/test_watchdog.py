from types import SimpleNamespace

import numpy as np
import pytest

from cute_sim import watchdog


def test_one_long_pause_is_no_endless_loop(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now))
    monkeypatch.setattr(watchdog, "census", lambda machine, headline, remedy: TimeoutError(headline))
    monkeypatch.setattr(watchdog, "endless_remedy", lambda machine: "")
    threads = SimpleNamespace(started=1, alive_in_slot=np.ones(1))
    machine = SimpleNamespace(threads=threads, memory=SimpleNamespace(windows={}, reached_in_cluster=()))
    watching = watchdog.Watchdog(machine, max_steps=1)

    def wait(seconds):
        clock.now += seconds
        watching.check()

    wait(1)
    wait(100)
    with pytest.raises(TimeoutError, match="endless"):
        for _ in range(100):
            wait(1)
