"""Remembering what each running engine's chat template does."""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from onebit.kinds.template import Template
from onebit.runtime.engine import Engine

_UNKNOWN = Template()


@dataclass
class _Knowledge:
    template: Template | None = None
    asking: asyncio.Lock = field(default_factory=asyncio.Lock)


_KNOWN: WeakKeyDictionary[Engine, _Knowledge] = WeakKeyDictionary()


async def learned(engine: Engine) -> Template:
    """The first request that needs it asks the engine. Raises NoAnswerError."""
    if (ability := engine.kind.templates) is None:
        return _UNKNOWN
    known = _KNOWN.get(engine) or _KNOWN.setdefault(engine, _Knowledge())
    if known.template is None:
        async with known.asking:
            known.template = known.template or await ability.learn(engine)
    return known.template
