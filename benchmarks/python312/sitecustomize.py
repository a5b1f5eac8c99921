"""Backports `os.process_cpu_count` (Python 3.13) and `Executor.map(buffersize=)` (3.14).

Only `make gpu-check` puts this directory on PYTHONPATH, because GPU images ship Python 3.12.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import islice
from typing import Any

_map_unbuffered = Executor.map


def count_process_cpus() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def map_buffered(
    executor: Executor,
    function: Callable[..., Any],
    *iterables: Iterable[Any],
    buffersize: int | None = None,
    **options: Any,
) -> Iterator[Any]:
    """Map in order, at most `buffersize` calls ahead. Only an unbuffered map has a timeout."""
    if buffersize is None:
        return _map_unbuffered(executor, function, *iterables, **options)
    submissions = (executor.submit(function, *args) for args in zip(*iterables, strict=False))
    futures = deque(islice(submissions, buffersize))

    def iter_results() -> Iterator[Any]:
        try:
            while futures:
                futures.extend(islice(submissions, 1))
                yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    return iter_results()


if sys.version_info < (3, 13):
    os.process_cpu_count = count_process_cpus
if sys.version_info < (3, 14):
    Executor.map = map_buffered
