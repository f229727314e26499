"""What the model can do when nothing is in its way. Every other probe is judged against this."""

import math
from dataclasses import dataclass, replace

from onebit.engines.generation import Generation, Prompt
from onebit.server import markers
from onebit.verify.client import Client, ServerError
from onebit.verify.results import Check

_TRIES = 3
_OPENINGS = ("The capital of France is", "Once upon a time, there", "Water boils when you")
WEAK = "The model cannot repeat a marker even from a short prompt, so this cannot be judged."
_BROKEN = (
    "The back end computes garbage, or the model file is damaged. Compare with --device cpu; "
    "then try --flash-attn off, --cache-type f16 or another quant."
)


@dataclass(frozen=True)
class Attempt:
    """A prompt that states a marker, and the answer that should repeat it."""

    marker: str
    prompt: Prompt
    reply: Generation

    @property
    def recalled(self) -> bool:
        return markers.has_marker(self.reply, self.marker)

    @property
    def garbled(self) -> bool:
        return markers.repeated_character(self.reply.text) is not None

    @property
    def quoted(self) -> str:
        return markers.quoted(self.reply.text)


def ask_marker(
    client: Client, marker: str, prompt: Prompt, *, cached: bool = False, **options: int
) -> Attempt:
    tokens = markers.answer_tokens(native=client.native)
    return Attempt(marker, prompt, client.ask(prompt, tokens, cache_prompt=cached, **options))


@dataclass(frozen=True)
class Ability:
    client: Client
    """On the route by which the model did best."""
    attempts: tuple[Attempt, ...]
    recalled: int

    @property
    def able(self) -> bool:
        return self.recalled * 2 > _TRIES


def _try(client: Client) -> Ability:
    attempts = tuple(
        ask_marker(client, each, markers.recall_prompt(each)) for each in markers.new_markers(_TRIES)
    )
    return Ability(client, attempts, sum(attempt.recalled for attempt in attempts))


def measure_ability(client: Client) -> Ability:
    found = _try(client)
    if found.able or not client.native:
        return found
    try:  # Some models make sense only inside their chat template.
        chat = _try(replace(client, native=False))
    except ServerError:
        return found
    return chat if chat.able else found


def check_output(ability: Ability, device: str | None) -> Check:
    """Random weights may repeat a token when greedy too. Only a fault does so for any prompt when sampled."""
    client = ability.client
    garbled = [attempt.quoted for attempt in ability.attempts if attempt.garbled]
    if ability.able and garbled:
        return Check("fail", f"One short prompt got {garbled[0]}, while others got sound answers.", _BROKEN)
    if ability.able:
        return Check("pass", f"{ability.recalled} of {_TRIES} short prompts got their marker back.")
    options = {"temperature": 1.5, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "n_probs": 2}
    sampled = [
        client.ask(Prompt(opening), 24, **(options if client.native else {"temperature": 1.0}))
        for opening in _OPENINGS
    ]
    if any(logprob is None or math.isnan(logprob) for reply in sampled for _, logprob in reply.top_logprobs):
        return Check("fail", "The model's probabilities are not numbers (NaN).", _BROKEN)
    characters = {markers.repeated_character(reply.text) for reply in sampled}
    if len(characters) == 1 and None not in characters:
        evidence = markers.quoted(sampled[0].text)
        return Check("fail", f"Every prompt gets a run of one character, even sampled: {evidence}.", _BROKEN)
    causes = []
    if device != "cpu":
        causes.append(
            "For a trained model, run verify with --device cpu: a pass there puts the fault in this setup."
        )
    if not client.native:
        causes.append(
            "A repeat penalty of the server's own, such as Ollama's, also stops a small model from copying."
        )
    return Check(
        "skip",
        f"The model repeated {ability.recalled} of {_TRIES} markers and wrote "
        f"{ability.attempts[0].quoted}. Weak or random weights cannot be told from a fault.",
        " ".join(causes),
    )
