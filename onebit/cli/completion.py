"""Shell completion. A broken file offers nothing rather than an error in the user's prompt."""

from collections.abc import Callable, Iterable

from onebit.config.schema import OPTIONS
from onebit.errors import OnebitError

Completer = Callable[[str], list[str]]


def _completer(names: Callable[[], Iterable[str]]) -> Completer:
    def complete(incomplete: str) -> list[str]:
        try:
            return [name for name in names() if name.startswith(incomplete)]
        except (OnebitError, OSError):
            return []

    return complete


def _profile_names() -> Iterable[str]:
    from onebit.config.profiles import available

    return available()


def _model_names() -> Iterable[str]:
    from onebit.config.profiles import stack
    from onebit.models.library import scan

    return [entry.name for entry in scan(stack().settings.model_dirs) if not entry.problem]


def _engine_names() -> Iterable[str]:
    from onebit.builds.store import list_engines

    return [engine.name for engine in list_engines()]


profiles = _completer(_profile_names)
models = _completer(_model_names)
engines = _completer(_engine_names)
settings = _completer(lambda: OPTIONS)


def for_setting(key: str) -> Completer | None:
    if choices := OPTIONS[key].type.choices:
        return _completer(lambda: choices)
    return {"model": models, "draft": models, "engine": engines}.get(key)
