import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from simulations.engines.signals import signals_held

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@pytest.fixture(autouse=True)
def as_in_the_command():
    before = [signal.signal(number, signal.default_int_handler) for number in SIGNALS]
    yield
    for number, handler in zip(SIGNALS, before, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_waits_for_the_end_of_the_outermost_block(number):
    steps = []
    with pytest.raises(KeyboardInterrupt), signals_held():
        with signals_held():
            signal.raise_signal(number)
            steps.append("inner")
        steps.append("outer")
    assert steps == ["inner", "outer"]


def test_a_second_signal_does_not_wait():
    steps = []
    with pytest.raises(KeyboardInterrupt), signals_held():
        for step in range(2):
            signal.raise_signal(signal.SIGINT)
            steps.append(step)
    assert steps == [0]


def test_a_handler_that_the_block_sets_does_not_outlast_it():
    with signals_held():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert [signal.getsignal(number) for number in SIGNALS] == [signal.default_int_handler] * 2


def test_another_thread_leaves_the_handlers_alone():
    with ThreadPoolExecutor(1) as thread:
        handler = thread.submit(signals_held()(signal.getsignal), signal.SIGINT).result()
    assert handler is signal.default_int_handler
