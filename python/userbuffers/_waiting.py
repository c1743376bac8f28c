import datetime
import math
import os
import time
from collections.abc import Callable

# A longer gap between two looks at the clock means that this process was suspended.
LONGEST_GAP = 0.05


def wait_until(is_done: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Polls without holding the GIL, so that signal handlers run.

    It gives False once this process has run for `seconds`.
    """
    waited, last = 0.0, time.monotonic()
    while not is_done():
        now = time.monotonic()
        waited, last = waited + min(now - last, LONGEST_GAP), now
        if waited > seconds:
            return False
        # A real sleep takes 50 µs at the least. Later ones add at most a 32nd to the wait.
        if waited < 0.002:
            os.sched_yield()
        else:
            time.sleep(min(waited / 32, 0.001))
    return True


def spell_duration(timeout: float | datetime.timedelta | str | None) -> object:
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, float) and 0 < timeout < math.inf:
        return f"{math.ceil(timeout * 1000)}ms"
    return timeout
