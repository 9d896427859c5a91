"""Makes an iterator's next items in the background."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_END: Any = object()


def prefetch(items: Iterable[T], ahead: int = 2) -> Generator[T, None, None]:
    """The same items, made up to `ahead` early on one thread. An exception arrives where its item would have."""
    iterator = iter(items)
    worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch")
    try:
        pending = deque(worker.submit(next, iterator, _END) for _ in range(max(ahead, 1)))
        while (item := pending.popleft().result()) is not _END:
            pending.append(worker.submit(next, iterator, _END))
            yield item
    finally:
        worker.shutdown(wait=False, cancel_futures=True)
