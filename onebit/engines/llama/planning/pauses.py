"""The flags that keep one request's prompt from holding up the others."""

from onebit.config.layers import ONEBIT
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import DEFAULT_BATCH, DEFAULT_UBATCH, Flags, flag

_WIDEST_NGRAM_DRAFT = 64
# Below these, a prompt is read much more slowly even when it is alone.
_LEAST_ON_A_GPU, _LEAST_ON_THE_CPU = 128, 32


def tokens_of_streams(flags: Flags) -> int:
    """The most that the running streams put into one step. The engine aborts if that is over its batch."""
    ngram = _WIDEST_NGRAM_DRAFT if "ngram" in flags.text("--spec-type") else 0
    widths = (flags.number(each.key, 0) for each in flags if each.key.endswith(("-n-max", "-size-m")))
    return flags.number("-np", 1) * (1 + max([ngram, *widths]))


def limit_pauses(facts: Facts, flags: Flags) -> int | None:
    """Gives the least batch to which a running server may go down, where only that can keep to --max-pause."""
    seconds = facts.stack.settings.max_pause
    if not seconds or flags.number("-np", 1) == 1:
        return None
    if facts.engine.has_patch_for("--max-pause"):
        why = "The shortest prompt goes first, in steps that pause a stream for no longer than this."
        flags.set(flag("--max-pause", f"{seconds:g}", facts.stack.source("max_pause", ONEBIT), why))
        return None
    is_users = any(given.source != ONEBIT for given in map(flags.get, ("-b", "-ub")) if given)
    least = max(2 * tokens_of_streams(flags), _LEAST_ON_A_GPU if facts.accelerators else _LEAST_ON_THE_CPU)
    if (batch := max(flags.number("-ub", DEFAULT_UBATCH), least)) < DEFAULT_BATCH:
        why = "Streams get a token at each step, and a step of one micro-batch reads a prompt as fast."
        flags.default(flag("-b", batch, ONEBIT, why))
    return None if is_users or facts.projector else least
