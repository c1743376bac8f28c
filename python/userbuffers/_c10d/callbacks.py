"""Gives the callback of a collective's future a fixed place among its group's calls on the CPU.

PyTorch runs a callback at once if its future has ended, and otherwise whenever that happens. The
collectives that it makes would then have different places on different ranks, and could pair up
with the wrong ones. So the callback joins the group's queue when it is added. PyTorch has no hook
for that moment, so this wraps the methods. They treat all other futures as before.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

NextTurn = Callable[[bool], Any]
"""Takes whether the callback's future has ended. Gives a future that ends at what is now the end
of the queue, or None if the callback need not queue."""

_next_turns: "weakref.WeakKeyDictionary[Any, NextTurn]" = weakref.WeakKeyDictionary()
_latest = threading.local()


def order_callbacks_of(future: Any, next_turn: NextTurn) -> None:
    _wrap_methods()
    _next_turns[future] = _latest.next_turn = next_turn


def _in_turn(add: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def add_in_turn(future: Any, callback: Callable[[Any], Any]) -> Any:
        next_turn = _next_turns.get(future)
        turn = next_turn(future.done()) if next_turn else None
        chained = add(future, callback) if turn is None else add(turn, lambda _: callback(future))
        if next_turn and chained is not None:
            _next_turns[chained] = next_turn
        return chained

    return add_in_turn


@functools.cache
def _wrap_methods() -> None:
    future_class: Any = torch._C.Future
    future_class.then = _in_turn(future_class.then)
    future_class.add_done_callback = _in_turn(future_class.add_done_callback)


@functools.cache
def follow_futures_through_cpp() -> None:
    """For a Backend, whose works reach the program in C++ wrappers, and whose futures do too."""
    work_class: Any = dist.Work
    original = work_class.get_future

    def get_future(work: dist.Work) -> Any:
        _latest.next_turn = None
        future = original(work)
        if _latest.next_turn is not None:
            _next_turns[future] = _latest.next_turn
        return future

    work_class.get_future = get_future
