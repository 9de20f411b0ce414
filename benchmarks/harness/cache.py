"""Results stored as JSON under `runs/`, so that an interrupted benchmark resumes."""

import json
import multiprocessing
import re
from pathlib import Path

import torch
from common import IS_FULL_LENGTH
from threadpoolctl import threadpool_limits

from harness.measurement import run_in_new_process

_WORKER_COUNT = 2


def slugify_label(label):
    return re.sub(r"\W+", "-", label.lower()).strip("-")


class ResultCache:
    """One JSON file per key in `runs/<name>`. Benchmarks also keep their models and texts in `directory`."""

    def __init__(self, name):
        self.directory = Path("runs", name)
        self.directory.mkdir(parents=True, exist_ok=True)

    def read_result(self, key):
        return json.loads(self._get_path(key).read_text())

    def compute_result(self, key, function, *arguments):
        """Return the stored result of `key`. If there is none, compute `function(*arguments)` in a new process."""
        return self.compute_in_current_process(key, run_in_new_process, function, *arguments)

    def compute_in_current_process(self, key, function, *arguments):
        """Like `compute_result`, for a `function` that starts its own processes."""
        if not self._get_path(key).exists():
            self._write_result(key, function, *arguments)
        return self.read_result(key)

    def compute_in_parallel(self, jobs):
        """Return the results of `jobs`, a dict of `key: (function, *arguments)`, by key.

        Each job gets one core, which gives the highest throughput but distorts wall-clock times. Full-length runs
        are sequential.
        """
        pending_jobs = [(key, *job) for key, job in jobs.items() if not self._get_path(key).exists()]
        if pending_jobs and not IS_FULL_LENGTH:
            with multiprocessing.get_context("fork").Pool(_WORKER_COUNT, maxtasksperchild=1) as pool:
                pool.starmap(self._write_result_single_threaded, pending_jobs, chunksize=1)
        return {key: self.compute_result(key, *job) for key, job in jobs.items()}

    def _get_path(self, key):
        return self.directory / f"{key}.json"

    def _write_result(self, key, function, *arguments):
        self._get_path(key).write_text(json.dumps(function(*arguments)))

    def _write_result_single_threaded(self, key, function, *arguments):
        torch.set_num_threads(1)
        with threadpool_limits(1):
            self._write_result(key, function, *arguments)
