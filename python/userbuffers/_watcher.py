import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable

from userbuffers._error import Error

# A thread causes these itself, and their handlers have to run on it.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}

_ending = threading.Lock()


def end_the_worker(error: Error) -> None:
    """The engine plug-in's `on_error`. A manager that is given it also has its kernels trap."""
    _ending.acquire()  # One thread logs the cause, and any other waits here for the end.
    logger = logging.getLogger("userbuffers.engines")
    logger.critical("An all-reduce has failed, so this worker ends: %s", error)
    logging.shutdown()
    os._exit(1)  # The main thread may be waiting for the GPU, or for its peers.


class Watcher:
    """Runs a callback on a thread of its own each time a manager fails.

    The library's thread only signals `alarm`. It must not wait for the GIL, since a thread that
    holds the GIL may be ending the manager, and so waiting for it.
    """

    def __init__(self, callback: Callable[[Error], object]) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._is_stopped = False
        self._process = os.getpid()
        self.alarm = os.eventfd(0)

    def start(self, check: Callable[[], None]) -> None:
        # A thread inherits this mask. Signals are for the program's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            threading.Thread(
                target=self._watch, args=(check, mask), name="userbuffers", daemon=True
            ).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """No callback starts after this."""
        if os.getpid() != self._process:
            return  # A forked child shares the alarm, but must not end its parent's watch.
        with self._lock:
            self._is_stopped = True
            os.eventfd_write(self.alarm, 1)

    def _watch(self, check: Callable[[], None], callers_mask: Iterable[int]) -> None:
        while not self._is_stopped:  # The manager may recover, and fail again.
            os.eventfd_read(self.alarm)
            try:
                with self._lock:
                    if not self._is_stopped:
                        check()
            except Error as error:
                self._call_back(error, callers_mask)

    def _call_back(self, error: Error, callers_mask: Iterable[int]) -> None:
        # The callback is the program's, and may raise a signal or start a process.
        own_mask = signal.pthread_sigmask(signal.SIG_SETMASK, callers_mask)
        try:
            self._callback(error)
        except Exception:
            logging.getLogger("userbuffers").exception("on_error has raised")
        signal.pthread_sigmask(signal.SIG_SETMASK, own_mask)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.alarm)
