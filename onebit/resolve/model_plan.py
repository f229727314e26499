"""The plan of one model, from whichever kind of engine its settings choose."""

from onebit.config.layers import Stack
from onebit.kinds.llama.gather import plan_model
from onebit.kinds.registry import kind_for
from onebit.models.chosen import Chosen
from onebit.models.facts import ModelFacts
from onebit.plan.values import Plan


def make_plan(stack: Stack, strict: bool = True) -> Plan:
    """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning."""
    return kind_for(stack).plan(stack, strict)


def plan_from_headers(
    stack: Stack, name: str, model: ModelFacts, projector: ModelFacts | None = None
) -> Plan:
    """How llama-server would run a model whose files need not be here. Raises `RefusedError` for a misfit."""
    return plan_model(stack, strict=False, choose=lambda _: Chosen(name, model, projector=projector))
