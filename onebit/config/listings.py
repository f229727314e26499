"""A memo for folder listings and probes that lasts while many models are planned, so the cost stays linear."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

_results: ContextVar[dict[tuple[object, str], Any] | None] = ContextVar("listings", default=None)


def listing(read: Callable[P, T]) -> Callable[P, T]:
    """Inside `shared_listings`, calls with equal arguments share one result, which callers must not change."""

    @wraps(read)
    def remembered(*args: P.args, **kwargs: P.kwargs) -> T:
        results = _results.get()
        if results is None:
            return read(*args, **kwargs)
        key = (read, repr((args, kwargs)))
        if key not in results:
            results[key] = read(*args, **kwargs)
        return cast(T, results[key])

    return remembered


@contextmanager
def shared_listings() -> Iterator[None]:
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def forget_listings() -> None:
    """Call it after a download or a build, which the listings so far do not show."""
    if results := _results.get():
        results.clear()
