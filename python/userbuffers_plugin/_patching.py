"""Finds and changes the parts of an engine that the plug-in relies on.

Such a part is a *hook*, and has a name like `package.module:Class.method`.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any


@functools.cache
def find(hook: str) -> Any:
    return pkgutil.resolve_name(hook)


def why_missing(engine: str, hooks: Iterable[str]) -> str | None:
    """A sentence about the first hook that the engine lacks, or None if it has them all."""
    for hook in hooks:
        try:
            pkgutil.resolve_name(hook)
        except (ImportError, AttributeError) as error:
            return f"this version of {engine} has no {hook} ({error})"
    return None


def wrap(hook: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of `hook` is a call of `wrapper` with the original in front."""
    module, _, path = hook.partition(":")
    parent, _, name = path.rpartition(".")
    owner = find(f"{module}:{parent}")
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


def override_methods(instance: object, overrides: type) -> None:
    """Gives one object the methods of `overrides`, which reach its former ones through `super`.

    The object keeps its identity, state and base class, all of which the engines rely on.
    """
    theirs = type(instance)
    instance.__class__ = type(f"Userbuffers{theirs.__name__}", (overrides, theirs), {})
