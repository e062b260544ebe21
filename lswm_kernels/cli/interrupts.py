"""Ctrl-C, and the SIGTERM with which a scheduler ends a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def _handled_by(handler: Callable[..., object]) -> Iterator[None]:
    # Python runs handlers only on the main thread, and lets no other thread set them.
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def raised() -> AbstractContextManager[None]:
    """Inside, either signal raises KeyboardInterrupt."""
    return _handled_by(signal.default_int_handler)


@contextmanager
def postponed() -> Iterator[None]:
    """Either signal waits for the end of the block."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])
