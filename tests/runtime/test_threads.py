import threading
from functools import partial

import pytest

from fetchsafe.runtime import threads
from fetchsafe.runtime.threads import on_all_cores
from tests.support.process import wait_until


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)


def test_jobs_start_while_more_are_found_and_the_largest_waiting_job_goes_first():
    begun, all_found, done = threading.Event(), threading.Event(), []

    def jobs():
        yield 1, lambda: (begun.set(), all_found.wait())
        assert begun.wait(60)
        yield from ((size, partial(done.append, size)) for size in (2, 4, 3))
        all_found.set()

    on_all_cores(jobs(), lambda: None)
    assert done == [4, 3, 2]


def test_an_error_while_finding_jobs_drops_the_waiting_ones_and_ends_the_threads():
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


def test_the_caller_does_the_jobs_if_the_system_grants_no_thread(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    done = []
    monkeypatch.setattr(threading.Thread, "start", refuse)
    on_all_cores(((size, partial(done.append, size)) for size in (1, 2)), lambda: None)
    assert done == [2, 1]


def test_a_jobs_exception_is_raised_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        on_all_cores([(1, lambda: 1 / 0)], lambda: None)
