"""Processes that do runs side by side, each with a Hub and programs of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.util import Finalize

from tests.stateful import walk
from tests.stateful.programs import Programs

_programs = None


def start(jobs, product):
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare, (product,))


def _prepare(product):
    global _programs
    _programs = Programs(product)
    Finalize(None, _programs.__exit__, exitpriority=0)  # a pool's processes skip atexit


def run(seed, length):
    return walk.run(_programs, seed, length)


def shrink(case):
    return walk.shrink(_programs, case)
