import os
import threading
from collections.abc import Callable

from userbuffers._error import Error


class Watcher:
    """Runs a callback on a thread of its own once a manager has failed.

    The library's thread only signals `alarm`. It must not wait for the GIL, since it also watches
    the peers.
    """

    def __init__(self, callback: Callable[[Error], object]) -> None:
        self._callback = callback
        self._lock = threading.Lock()
        self._is_stopped = False
        self._process = os.getpid()
        self.alarm = os.eventfd(0)

    def start(self, check: Callable[[], None]) -> None:
        threading.Thread(target=self._watch, args=(check,), name="userbuffers", daemon=True).start()

    def stop(self) -> None:
        """No callback starts after this."""
        if os.getpid() != self._process:
            return  # A forked child shares the alarm, but must not end its parent's watch.
        with self._lock:
            self._is_stopped = True
            os.eventfd_write(self.alarm, 1)

    def _watch(self, check: Callable[[], None]) -> None:
        os.eventfd_read(self.alarm)
        try:
            with self._lock:
                if not self._is_stopped:
                    check()
        except Error as error:
            self._callback(error)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.alarm)
