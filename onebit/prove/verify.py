"""Every check on one setup."""

from collections.abc import Collection

from onebit.checks import draft, suite
from onebit.checks.client import ServerError
from onebit.checks.results import Check, not_applicable
from onebit.checks.suite import Progress
from onebit.checks.target import Target
from onebit.config.layers import Stack
from onebit.errors import OnebitError
from onebit.kinds.registry import kind_of
from onebit.prove.subject import started, without_draft
from onebit.prove.trial import Trial
from onebit.resolve.model_plan import make_plan

_AGAINST_CONTROL = ("draft-greedy", "draft-sampling")


def _same_for_both(check: Check) -> list[Check]:
    return [check.named(name) for name in _AGAINST_CONTROL]


def verify_running(target: Target, progress: Progress) -> list[Check]:
    checks = suite.run(suite.probes(target, lambda: None), progress)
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
            return suite.run(comparisons, progress, names)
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
    logged = stack.over("verify", **kind_of(plan).settings_to_log_placement(plan))
    with started(logged) as (running, target):
        checks = suite.run(suite.probes(target, running.log), progress, only)
        if plan.speculation and compared:
            progress("Collecting output with the draft")
            try:
                evidence = draft.gather(target)
            except ServerError as error:
                rest = _same_for_both(suite.failed_request(error))
        stability = _stability(running).named("stability")
    if evidence:
        rest = _compare(without_draft(stack, plan), evidence, compared, progress)
    return [*checks, *(check for check in rest if check.name in compared), stability]
