"""The checks that one running server can show, in order."""

from collections.abc import Callable, Collection
from functools import cache as once

from onebit.checks import cache, conversations, draft, gpu, instructions, isolation, recall, tools, vectors
from onebit.checks.ability import Ability, check_output, measure_ability
from onebit.checks.client import ServerError
from onebit.checks.results import Check
from onebit.checks.target import Target

Progress = Callable[[str], None]
Probe = Callable[[], Check]
_LEAST_CONTEXT = 128


def probes(target: Target, log: Callable[[], str | None]) -> dict[str, Probe]:
    if target.mode != "chat":
        return {
            target.mode: lambda: vectors.check_vectors(target.client, target.mode),
            "gpu-offload": lambda: gpu.check_offload(target, log()),
        }
    if not target.has_room_for(_LEAST_CONTEXT):
        return {"output": lambda: Check("skip", f"No probe fits a slot of {target.ctx_per_slot} tokens.")}

    @once
    def ability() -> Ability:
        return measure_ability(target.client)

    @once
    def cycle() -> tuple[cache.Step, ...]:
        return cache.run_cycle(target, ability())

    return {
        "output": lambda: check_output(ability(), target.device),
        "isolation": lambda: isolation.check_isolation(target, ability(), cached=False),
        "isolation-cached": lambda: isolation.check_isolation(target, ability(), cached=True),
        "cache-answers": lambda: cache.check_answers(cycle(), ability()),
        "cache-reuse": lambda: cache.check_reuse(cycle(), ability()),
        "conversations": lambda: conversations.check_conversations(target),
        "recall": lambda: recall.check_recall(target, ability()),
        "tool-calls": lambda: tools.check_tools(target, ability()),
        "instructions": lambda: instructions.check_instructions(target),
        "gpu-offload": lambda: gpu.check_offload(target, log()),
        "gpu-scaling": lambda: gpu.check_scaling(target),
        "draft-acceptance": lambda: draft.check_acceptance(target, ability()),
    }


def failed_request(error: ServerError) -> Check:
    return Check("fail", f"A request failed: {error.message}", error.hint)


def run(chosen: dict[str, Probe], progress: Progress, only: Collection[str] | None = None) -> list[Check]:
    """A request that fails, fails its check. A server that stays silent is not asked again."""
    checks, silent = [], False
    for name, probe in chosen.items():
        if only is not None and name not in only:
            continue
        if silent:
            checks.append(Check("skip", "The server had stopped answering.", name=name))
            continue
        progress(f"Checking {name}")
        try:
            checks.append(probe().named(name))
        except ServerError as error:
            checks.append(failed_request(error).named(name))
            silent = error.status is None
    return checks
