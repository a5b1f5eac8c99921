"""Mapping a function over a stream on threads."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

CPU_COUNT = os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = CPU_COUNT
) -> Generator[Result]:
    """Yield the results in order, with at most `2 * threads` pending, so memory stays bounded."""
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    if len(first_items) < 2:  # a thread pool would add 10% to the time of one small prediction
        yield from map(function, first_items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, chain(first_items, iterator), buffersize=2 * threads)
