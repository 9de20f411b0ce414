"""Measurement of time and memory, and process isolation."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor


def measure_seconds(function, *arguments, clock=time.perf_counter, **keywords):
    start_time = clock()
    function(*arguments, **keywords)
    return clock() - start_time


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def run_in_new_process(function, *arguments, start_method="fork"):
    """Return `function(*arguments)` from a child process, which has its own caches and its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments).result()
