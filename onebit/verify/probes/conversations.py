"""With more conversations than slots, none may see another's text.

They share a long system prompt and have long histories, so that a server which copies a shared start
from slot to slot, or parks a conversation and brings it back, has reason to do both.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from onebit.engines.generation import Generation
from onebit.server import markers
from onebit.verify.agent_script import ScriptedChat
from onebit.verify.client import Client, concurrently
from onebit.verify.results import Check
from onebit.verify.target import Target
from onebit.verify.workloads import PromptWriter

_TURNS = 3
_MOST_SLOTS = 32
_SYSTEM_TOKENS, _NOTES_TOKENS = 640, 320
_ANSWER_TOKENS = 20
_SPARE_TOKENS = 256
"""For the markers, the questions, the answers and the chat template."""
_LEAST_TEXT_TOKENS = 96
_HINT = (
    "A copied or restored slot holds the wrong state. Try --cache-ram 0, another --device or another engine, "
    "and report it with the output of `onebit plan`."
)


@dataclass(frozen=True)
class _Conversation:
    marker: str
    chat: ScriptedChat

    def ask(self, client: Client) -> Generation:
        answer = client.chat(self.chat.messages(len(self.chat.replies)), _ANSWER_TOKENS)
        self.chat.replies.append(answer)
        return answer

    def recalls_without_cache(self, client: Client, turn: int) -> bool:
        answer = client.chat(self.chat.messages(turn), _ANSWER_TOKENS, cache_prompt=False)
        return markers.has_marker(answer, self.marker)


def _write_conversations(client: Client, count: int, text_tokens: int) -> list[_Conversation]:
    writer, rng = PromptWriter(client), random.Random()
    notes_tokens = text_tokens * _NOTES_TOKENS // (_SYSTEM_TOKENS + _NOTES_TOKENS)
    system = f"{rng.randrange(10**5, 10**6)}.{writer.fill(rng, text_tokens - notes_tokens)}"
    conversations = []
    for marker in markers.new_markers(count):
        first = f"{writer.fill(rng, notes_tokens).strip()}\n{markers.statement(marker)}{markers.QUESTION}"
        conversations.append(
            _Conversation(marker, ScriptedChat(system, [first] + [markers.QUESTION.strip()] * (_TURNS - 1)))
        )
    return conversations


def _take_turn(client: Client, conversations: Sequence[_Conversation], turn: int) -> list[Generation]:
    """The middle turn goes one by one, so that each conversation finds its slot taken by another."""
    if turn == 1:
        return [each.ask(client) for each in conversations]
    return concurrently(lambda each: each.ask(client), conversations)


def _judge_recall(client: Client, conversations: Sequence[_Conversation], slots: int) -> Check:
    answers = [answer for each in conversations for answer in each.chat.replies]
    missed = [
        (each, turn)
        for each in conversations
        for turn, answer in enumerate(each.chat.replies)
        if not markers.has_marker(answer, each.marker)
    ]
    held = f"{len(answers) - len(missed)} of {len(answers)} answers held their own marker"
    if len(missed) * 4 > len(answers):
        # Other batch sizes can flip a near-tie, but not in every conversation that is asked again.
        # These are the first misses of up to three conversations.
        retried = list({each.marker: (each, turn) for each, turn in reversed(missed)}.values())[:3]
        if len(retried) > 1 and all(each.recalls_without_cache(client, turn) for each, turn in retried):
            first, turn = retried[0]
            evidence = markers.quoted(first.chat.replies[turn].text)
            return Check("fail", f"Only {held} ({evidence}), and without the cache they do.", _HINT)
    if len(missed) * 2 > len(answers):
        return Check("skip", f"No answer leaked, but only {held}, which is too few to judge.")
    detail = f"In {len(conversations)} conversations on {slots} {'slot' if slots == 1 else 'slots'}, {held}"
    detail += ", and none another's."
    if all(answer.cached_tokens is not None and answer.prompt_tokens for answer in answers):
        cached, read = (sum(getattr(a, key) for a in answers) for key in ("cached_tokens", "prompt_tokens"))
        detail += f" {cached / read:.0%} of their prompts came from the cache."
    return Check("pass", detail)


def check_conversations(target: Target) -> Check:
    text_tokens = target.longest_prompt(_SYSTEM_TOKENS + _NOTES_TOKENS, _SPARE_TOKENS)
    if text_tokens < _LEAST_TEXT_TOKENS:
        return Check("skip", f"A slot's {target.ctx_per_slot} tokens leave no room for a conversation.")
    slots = target.slots or 4
    if slots > _MOST_SLOTS:
        return Check("skip", f"To fill {slots} slots would take too long.", "Verify it with --parallel 4.")
    conversations = _write_conversations(target.client, slots + 2, text_tokens)
    own = [each.marker for each in conversations]
    for turn in range(_TURNS):
        if found := markers.leaks(own, _take_turn(target.client, conversations, turn), own):
            detail = f"In turn {turn + 1}, {len(found)} of {len(own)} conversations leaked: {found[0]}."
            return Check("fail", detail, _HINT)
    return _judge_recall(target.client, conversations, slots)
