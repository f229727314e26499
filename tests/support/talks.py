"""Conversations as the scheduler knows them, and the sizes of two kinds of model."""

from dataclasses import replace

from onebit.plan.values import Parking
from onebit.scheduler.fingerprint import fingerprint, read_conversation

GB = 10**9
PLAIN = Parking(possible=True, token_bytes=150_000)
HYBRID = replace(PLAIN, token_bytes=30_000, fixed_bytes=50_000_000, checkpoint_bytes=200_000_000)


def content_of(document, key="messages"):
    return fingerprint(read_conversation(document, key))


def talk(name, turns=1, system="rules"):
    """12,000 tokens of system prompt, and 1,000 a message."""
    messages = [{"role": "user", "content": f"{name} {at} ".ljust(4000, ".")} for at in range(turns)]
    return content_of({"messages": [{"role": "system", "content": system.ljust(48000, ".")}, *messages]})
