"""Keeping Ctrl-C and SIGTERM out of steps that cannot be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Put off a Ctrl-C or SIGTERM until the block ends, or until a second one comes.

    Their handlers are afterwards what they were before, even if the block has set others.
    """
    handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if (handler := signal.getsignal(number)) is not None
        and threading.current_thread() is threading.main_thread()
    }
    held: list[int] = []

    def release() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held.pop())

    def hold(number: int, frame: object) -> None:
        if held:
            release()
        else:
            held.append(number)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        release()
