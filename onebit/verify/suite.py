"""The checks of `onebit verify`, in order."""

import functools
from collections.abc import Callable, Collection

from onebit.config.layers import Stack, derived
from onebit.engines.registry import kind_of, make_plan
from onebit.errors import OnebitError
from onebit.plan.purposes import AUDIO_PURPOSES
from onebit.verify.client import ServerError
from onebit.verify.private_server import Trial, started, without_draft
from onebit.verify.probes import (
    cache,
    conversations,
    draft,
    gpu,
    instructions,
    isolation,
    recall,
    sound,
    tools,
    vectors,
)
from onebit.verify.probes.ability import Ability, Attempt, check_output, measure_ability
from onebit.verify.results import Check, not_applicable
from onebit.verify.target import Target

Progress = Callable[[str], None]
_Probe = Callable[[], Check]
_LEAST_CONTEXT = 128
_AGAINST_CONTROL = ("draft-greedy", "draft-sampling")


def probes(target: Target, log: Callable[[], str | None]) -> dict[str, _Probe]:
    if target.mode != "chat":
        check = sound.check_route if target.mode in AUDIO_PURPOSES else vectors.check_vectors
        return {
            target.mode: lambda: check(target.client, target.mode),
            "gpu-offload": lambda: gpu.check_offload(target, log()),
        }
    if not target.has_room_for(_LEAST_CONTEXT):
        return {"output": lambda: Check("skip", f"No probe fits a slot of {target.ctx_per_slot} tokens.")}

    @functools.cache
    def ability() -> Ability:
        return measure_ability(target.client)

    @functools.cache
    def cycle() -> list[Attempt]:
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


def _failed_request(error: ServerError) -> Check:
    return Check("fail", f"A request failed: {error.message}", error.hint)


def run(chosen: dict[str, _Probe], progress: Progress, only: Collection[str] | None = None) -> list[Check]:
    """Runs probes in order. A failed request fails its check, and after one with no answer the rest are skipped."""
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
            checks.append(_failed_request(error).named(name))
            silent = error.status is None
    return checks


def _same_for_both(check: Check) -> list[Check]:
    """Gives one outcome to both comparisons with the control, for when neither can be made."""
    return [check.named(name) for name in _AGAINST_CONTROL]


def verify_running(target: Target, progress: Progress) -> list[Check]:
    checks = run(probes(target, lambda: None), progress)
    if target.mode != "chat":
        return checks
    if not any(check.applies for check in checks if check.name == "draft-acceptance"):
        return checks + _same_for_both(not_applicable("There is no draft, or none that the server reports."))
    why = "This needs a second start without the draft, which --url cannot make."
    return checks + _same_for_both(Check("skip", why, "Run verify with the setup's options instead."))


def _stability(running: Trial) -> Check:
    """The gateway hides a restart between two requests, so it is asked."""
    try:
        status = running.status()
    except OnebitError:
        return Check("fail", "The server ended during the checks.", "Try the options with `onebit serve`.")
    if failure := status["last_failure"]:
        return Check(
            "fail", f"The engine failed during the checks: {failure['message']}", failure["hint"] or ""
        )
    return Check("pass", "The engine ran through all checks without a restart.")


def _compare(stack: Stack, evidence: draft.Evidence, names: list[str], progress: Progress) -> list[Check]:
    progress("Starting it again without the draft")
    try:
        with started(stack) as (_, control):
            comparisons = {
                "draft-greedy": lambda: draft.check_greedy(evidence, control),
                "draft-sampling": lambda: draft.check_distribution(evidence, control),
            }
            return run(comparisons, progress, names)
    except OnebitError as error:
        return _same_for_both(
            Check("skip", f"It did not start without the draft: {error.message}", error.hint)
        )


def verify_setup(stack: Stack, progress: Progress, only: Collection[str] | None = None) -> list[Check]:
    """With a draft this starts the model twice, one after the other."""
    plan = make_plan(stack)
    compared = [name for name in _AGAINST_CONTROL if plan.mode == "chat" and (only is None or name in only)]
    evidence, rest = None, _same_for_both(not_applicable(draft.NO_DRAFT))
    progress(f"Starting {plan.name} on {plan.device}")
    logged = stack.over(derived("verify"), **kind_of(plan).settings_for_verify(plan))
    with started(logged) as (running, target):
        checks = run(probes(target, running.log), progress, only)
        if plan.speculation and compared:
            progress("Collecting output with the draft")
            try:
                evidence = draft.gather(target)
            except ServerError as error:
                rest = _same_for_both(_failed_request(error))
        stability = _stability(running).named("stability")
    if evidence:
        rest = _compare(without_draft(stack, plan), evidence, compared, progress)
    return [*checks, *(check for check in rest if check.name in compared), stability]
