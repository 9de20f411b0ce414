"""Handles SIGTERM and SIGHUP like SIGINT (Ctrl-C), so that a run can save before it stops."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawValue
from types import FrameType

# Windows has no SIGHUP.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class StopSignal(KeyboardInterrupt):
    """Raised for a stop signal.

    Args:
        signal_number: The signal that was received.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def catch_stop_signals(*, defer: bool) -> Iterator[list[int]]:
    """Raise `StopSignal` for the first stop signal.

    Args:
        defer: Whether to raise it only when the block ends. A second SIGINT is still raised immediately. A second
            SIGTERM or SIGHUP is not, because launchers and shells forward those, so they often arrive twice.

    Yields:
        The list to which each received signal is appended.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        is_immediate = not received_signals and not defer
        is_forced = signal_number == signal.SIGINT and signal_number in received_signals
        received_signals.append(signal_number)
        if is_immediate or is_forced:
            raise StopSignal(signal_number)

    with _install_handler(handle_signal):
        yield received_signals
    if received_signals:
        raise StopSignal(received_signals[0])


@contextmanager
def postpone_stop_signals() -> Iterator[None]:
    """Deliver stop signals to the current handlers only after the block, and not at all if it raises.

    Yields:
        Nothing.
    """
    received_signals: list[int] = []
    with _install_handler(lambda signal_number, _: received_signals.append(signal_number)):
        yield
    for signal_number in received_signals:
        signal.raise_signal(signal_number)


@contextmanager
def _install_handler(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous_handlers = {}
    try:
        for signal_number in filter(_can_handle, _STOP_SIGNALS):
            previous_handlers[signal_number] = signal.signal(signal_number, handler)
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def _can_handle(signal_number: int) -> bool:
    handler = signal.getsignal(signal_number)
    # nohup ignores SIGHUP. The handler is None if C code installed it, and then cannot be restored.
    is_ignored = handler == signal.SIG_IGN and signal_number != signal.SIGINT
    return threading.current_thread() is threading.main_thread() and handler is not None and not is_ignored


class WorkerSignalGuard:
    """Keeps data-loader workers alive when all processes of a job get a signal, so that the main process can save."""

    def __init__(self) -> None:
        self._is_released = RawValue("b", False)

    def initialize_worker(self, worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
        """Install the signal handlers in a worker process.

        Args:
            worker_init_fn: The loader's original initialization function, which is called afterwards.
            worker_id: The index of the worker.
        """
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, self._handle_signal)
        if worker_init_fn is not None:
            worker_init_fn(worker_id)

    def release(self) -> None:
        """Let signals terminate the workers again. At exit, `multiprocessing` sends SIGTERM and waits for them."""
        self._is_released.value = True

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_released.value:
            os._exit(0)
