"""Pointing out profiles that would load one model twice, where one profile with presets would do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onebit.plan.values import Notice, Plan
from onebit.planning.request_flags import FIELD_LIKE_FLAG, FIELD_OF_FLAG
from onebit.planning.vocabulary import BUILT_IN

_FIELDS = FIELD_OF_FLAG | FIELD_LIKE_FLAG
_NAMING_FLAGS = ("-a", "--alias", "--slot-save-path")
_MOST_NAMES = 6


def _split(plan: Plan) -> tuple[tuple[object, ...], dict[str, str]]:
    """Gives what shapes the engine, and the request fields that its other flags stand for."""
    shaping, fields, words = [], {}, iter(plan.argv)
    for word in words:
        spec = BUILT_IN.find(word)
        if field := _FIELDS.get(spec.names[0] if spec else word):
            fields[field] = next(words, "")
        elif word in _NAMING_FLAGS:
            next(words, "")
        else:
            shaping.append(word)
    return (plan.model.path, frozenset(plan.env.items()), *shaping), fields


def twin_notices(plans: Sequence[Plan]) -> Iterator[Notice]:
    groups: dict[tuple[object, ...], dict[str, dict[str, str]]] = defaultdict(dict)
    for plan in plans:
        engine, fields = _split(plan)
        groups[engine][plan.name] = fields
    for twins in groups.values():
        if len(twins) < 2:
            continue
        keys = sorted({key for fields in twins.values() for key in fields})
        differing = [key for key in keys if len({fields.get(key) for fields in twins.values()}) > 1]
        *others, last = twins
        if len(others) >= _MOST_NAMES:
            others, last = others[:_MOST_NAMES], f"{len(twins) - _MOST_NAMES} more"
        yield Notice(
            "could-be-presets",
            f"{', '.join(others)} and {last} differ only in {', '.join(differing) or 'name'}, "
            "yet each loads the model for itself.",
            "Keep one profile, and list the others under its `presets`. They then share one engine.",
        )
