"""Counting prompt tokens: those that the engine computed, and the fewest that it could have."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from onebit.engines.generation import Generation, common_prefix_length
from onebit.verify.agent_script import ScriptedChat
from onebit.verify.client import NO_THINKING, Client, ServerError

_COUNTER = "llamacpp:prompt_tokens_total"


@dataclass(frozen=True)
class Turn:
    """A request that has been answered."""

    conversation: ScriptedChat
    number: int

    @property
    def reply(self) -> Generation:
        return self.conversation.replies[self.number]


def engine_counter(client: Client) -> int | None:
    """Reads how many prompt tokens the engine has computed, for anyone. None if the server does not say."""
    try:
        families = list(text_string_to_metric_families(client.get_text("/metrics")))
    except (ServerError, ValueError):
        return None
    counts = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == _COUNTER and client.model in (None, sample.labels.get("model", client.model))
    ]
    return round(sum(counts)) if counts else None


def computed_by_answers(turns: Sequence[Turn]) -> int | None:
    """Adds up what the answers say was not cached. That leaves out whatever else the server computed."""
    total = 0
    for turn in turns:
        if turn.reply.prompt_tokens is None or turn.reply.cached_tokens is None:
            return None
        total += turn.reply.prompt_tokens - turn.reply.cached_tokens
    return total


@dataclass
class PerfectCache:
    """Forgets nothing, and can resume from any token that it has read or written."""

    _sequences: list[list[int]] = field(default_factory=list)
    """Sorted, so that the two neighbours of a prompt are the ones that share most with it."""

    def cost(self, prompt: list[int], answer: list[int]) -> int:
        """Gives the number of tokens to compute for a prompt, and remembers it with its answer."""
        at = bisect_left(self._sequences, prompt)
        neighbours = self._sequences[max(at - 1, 0) : at + 1]
        known = max((common_prefix_length(prompt, each) for each in neighbours), default=0)
        # An answer's last token is chosen but never read, and even a known prompt needs its last one read.
        insort(self._sequences, prompt + answer[:-1])
        return max(len(prompt) - known, 1)


def least_by_tokens(client: Client, turns: Sequence[Turn], cache: PerfectCache) -> int | None:
    """Replays the turns' real tokens on a perfect cache. None if the server cannot give those tokens."""
    least = 0
    for turn in turns:
        try:
            rendered = client.render({"messages": turn.conversation.messages(turn.number), **NO_THINKING})
            prompt, answer = client.tokenize(rendered), client.tokenize(turn.reply.text, add_special=False)
        except ServerError as error:
            if error.status is None:
                raise
            return None
        if turn.reply.prompt_tokens not in (None, len(prompt)):
            return None
        least += cache.cost(prompt, answer)
    return least


def least_by_usage(client: Client, turns: Sequence[Turn], earlier: Sequence[Turn]) -> int | None:
    """Works from the counts in the answers, for a server that has no tokenizer route.

    It takes a template's closing tokens as shared too, so it errs low, and never flatters the server.
    """
    seen = {turn.conversation.system for turn in earlier}
    shared: dict[str, int] = {}
    least = 0
    for turn in turns:
        system, known = turn.conversation.system, 0
        if turn.reply.prompt_tokens is None:
            return None
        if turn.number:
            last = turn.conversation.replies[turn.number - 1]
            known = (last.prompt_tokens or 0) + (last.completion_tokens or 1) - 1
        elif system in seen:
            if system not in shared:
                alone = client.chat(ScriptedChat(system, ["a"]).messages(0), 1)
                shared[system] = alone.prompt_tokens or 0
            known = shared[system]
        seen.add(system)
        least += max(turn.reply.prompt_tokens - known, 1)
    return least
