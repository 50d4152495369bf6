"""What a progress callback is told when it is slow, and when there is nothing new."""

import asyncio
import threading
import time

import pytest

import fetchsafe
from fetchsafe import Notice, Progress
from fetchsafe.runtime.monitor import Monitor
from mock_hub import faults
from tests.support.builders import random_bytes


def report(done, phase="downloading"):
    return Progress(phase, done, 100, 0, 1, done)


def test_reports_that_a_callback_has_no_time_for_are_skipped_and_notices_are_not():
    seen, notice = [], Notice("retry", "reset")
    monitor = Monitor(seen.append)
    events = [report(100, "hashing"), report(1), notice, *map(report, range(2, 101))]
    worker = threading.Thread(target=lambda: list(map(monitor.emit, events)))
    worker.start()
    worker.join()
    monitor.deliver()
    assert seen == [report(100, "hashing"), notice, report(100)]


def test_a_slow_callback_on_the_working_thread_gets_few_reports_and_the_last():
    seen = []
    monitor = Monitor(lambda event: (seen.append(event.done), time.sleep(0.2)))
    for done in range(101):
        monitor.emit(report(done))
    assert seen == [0, 100]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_callback_can_cancel_while_the_hub_is_silent(hub, is_async):
    hub.add_repo("org/model", {"a": b"a"})
    hub.inject(faults.silence(), route="revision")

    def cancel(event):
        raise InterruptedError(event)

    with pytest.raises(InterruptedError) as caught:
        if is_async:
            asyncio.run(fetchsafe.aget("org/model", progress=cancel))
        else:
            fetchsafe.get("org/model", progress=cancel)
    assert caught.value.args == (Progress("listing", 0, 0, 0, 0, 0),)


def test_totals_include_the_files_that_were_finished_before(hub):
    hub.add_repo("org/model", {"old.dat": random_bytes(3000), "new.dat": random_bytes(1000, 1)})
    fetchsafe.get("org/model", "old.dat")
    events = []
    fetchsafe.get("org/model", progress=events.append)
    first, *_, last = (event for event in events if getattr(event, "phase", "") == "downloading")
    assert (first.done, first.total, first.files_done, first.files_total) == (3000, 4000, 1, 2)
    assert (last.done, last.files_done, last.moved) == (4000, 2, 1000)
