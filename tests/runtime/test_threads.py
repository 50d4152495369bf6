import threading
from functools import partial

import pytest

from fetchsafe.runtime import threads
from fetchsafe.runtime.threads import on_all_cores
from tests.support.process import wait_until


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)


def test_work_begins_while_more_is_found_and_the_largest_that_waits_is_next():
    begun, all_found, done = threading.Event(), threading.Event(), []

    def jobs():
        yield 1, lambda: (begun.set(), all_found.wait())
        assert begun.wait(60)
        yield from ((size, partial(done.append, size)) for size in (2, 4, 3))
        all_found.set()

    on_all_cores(jobs(), lambda: None)
    assert done == [4, 3, 2]


def test_a_failure_to_find_more_drops_what_waits_and_ends_the_threads():
    begun, has_failed, workers, done = threading.Event(), threading.Event(), [], []

    def jobs():
        yield 1, lambda: (workers.append(threading.current_thread()), begun.set(), has_failed.wait())
        assert begun.wait(60)
        yield 1, partial(done.append, 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        on_all_cores(jobs(), lambda: None)
    has_failed.set()
    wait_until(lambda: not workers[0].is_alive())
    assert done == []


def test_with_no_thread_to_be_had_the_caller_does_the_work(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    done = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    on_all_cores(((size, partial(done.append, size)) for size in (1, 2)), lambda: None)
    assert done == [2, 1]
