"""Making the engine call the one tool that a request names. By itself it knows only auto, none and required."""

from typing import Any

from onebit.gateway.dialects.draft import Draft
from onebit.gateway.dialects.turns import type_of
from onebit.gateway.errors import ApiError


def _name_in(holder: Any) -> Any:
    """The chat API keeps a name under `function`, and the others beside `type`."""
    named = holder.get("function", holder) if isinstance(holder, dict) else None
    return named.get("name") if isinstance(named, dict) else None


def narrow(draft: Draft, required: Any = "required") -> None:
    """Offers only the named tool. `required` is how this API asks for a call to any tool."""
    choice, tools = draft.document.get("tool_choice"), draft.list_at("tools")
    if not tools or type_of(choice) in ("", "auto", "any", "none"):
        return
    if type_of(choice) not in ("function", "tool"):
        draft.note("tool-choice-ignored", type_of(choice))
        return
    chosen = [tool for tool in tools if _name_in(tool) == _name_in(choice)]
    if not chosen:
        raise ApiError(400, "`tool_choice` names a tool that is not among the request's `tools`.")
    draft.set("tools", chosen)
    draft.set("tool_choice", required)
    draft.note("tool-choice-narrowed")
