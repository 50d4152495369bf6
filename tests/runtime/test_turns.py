import threading
import time

from fetchsafe.runtime.turns import Turns


def takes_a_turn(turns):
    done = threading.Event()

    def work():
        with turns.taken_for(1):
            done.set()

    threading.Thread(target=work, daemon=True).start()
    return done.wait(20)


def test_a_blocked_holder_stops_nobody():
    turns = Turns()
    with turns.taken_for(1):
        assert takes_a_turn(turns)


def test_turns_that_are_spent_blocked_are_suspended():
    turns = Turns()
    with turns.taken_for(1):
        time.sleep(0.3)
    assert turns.are_suspended


def test_a_large_file_and_a_lent_turn_hold_nobody_up():
    turns = Turns()
    with turns.taken_for(2**30):
        assert takes_a_turn(turns)
    with turns.taken_for(1), turns.lent():
        assert takes_a_turn(turns)
    assert not turns.are_suspended
