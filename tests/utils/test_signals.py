import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from coal_d2.utils.signals import defer_interrupts


def test_second_sigint_raises():
    with defer_interrupts() as interrupted:
        signal.raise_signal(signal.SIGINT)
        assert interrupted.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_repeated_sigterm_is_deferred():
    with defer_interrupts() as interrupted:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    assert interrupted.is_set()


def test_previous_handler_is_restored():
    previous_handler = signal.getsignal(signal.SIGTERM)
    with defer_interrupts():
        assert signal.getsignal(signal.SIGTERM) is not previous_handler
    assert signal.getsignal(signal.SIGTERM) is previous_handler


def test_worker_thread_installs_no_handler():
    def get_deferred_handler():
        with defer_interrupts():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_deferred_handler).result() is signal.getsignal(signal.SIGTERM)
