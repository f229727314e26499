"""What is known about the server under test: from onebit's plan, or from asking the server."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import httpx

from onebit.engines.generation import CHAT, first_count
from onebit.errors import NotNowError, UsageError, did_you_mean
from onebit.verify.client import NO_THINKING, Client, ServerError
from onebit.wire import dig

_OPTIONAL_FIELDS = {
    **NO_THINKING,
    "cache_prompt": False,
    "ignore_eos": True,
    "top_k": 40,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "seed": 1,
}
_MOST_OVER_ESTIMATE = 1.2
"""Without a tokenizer, a prompt's length is estimated from a sample. The real one may be this much longer."""


@dataclass(frozen=True)
class Target:
    """The server under test. A fact that it does not tell is None."""

    client: Client
    slots: int | None = None
    ctx_per_slot: int | None = None
    ubatch_size: int | None = None
    device: str | None = None
    mode: str = "chat"
    speculation: str | None = None
    """The engine's --spec-type: "none" when there is known to be none."""
    repeatable: bool = True
    tools: bool | None = None
    build: str | None = None
    model_path: str | None = None
    plan: Mapping[str, Any] | None = None

    @property
    def has_draft(self) -> bool:
        """Whether the server is known to speculate."""
        return self.speculation not in (None, "none")

    def has_room_for(self, tokens: int) -> bool:
        return self.ctx_per_slot is None or self.ctx_per_slot >= tokens

    def longest_prompt(self, wanted: int, spare: int, client: Client | None = None) -> int:
        """Gives the longest prompt, up to the size wanted, that leaves spare tokens in a slot.

        `client` is the one that will count the prompt's tokens, if that is not the target's own.
        """
        if self.ctx_per_slot is None:
            return wanted
        free = self.ctx_per_slot - spare
        return min(wanted, free if (client or self.client).native else int(free / _MOST_OVER_ESTIMATE))


def _lookup(client: Client, path: str) -> Any:
    """None for a route that the server lacks."""
    try:
        return client.get(path)
    except ServerError as error:
        where = str(client.http.base_url).rstrip("/")
        if error.status in (401, 403):
            raise UsageError(
                f"{where} refused the request: {error.message}",
                "Give its key, on onebit an administrator's, with --api-key-file or ONEBIT_API_KEY.",
            ) from None
        if path == "/v1/models" and (error.status == 503 or isinstance(error.__context__, httpx.HTTPError)):
            raise NotNowError(
                f"{where} is not serving: {error.message}", "Check the address, or wait until it has loaded."
            ) from None
        return None


def _listed(answer: Any, key: str) -> list[Any]:
    found = dig(answer, key)
    return found if isinstance(found, list) else []


def _pick(entries: list[Any], key: str, model: str | None) -> Any:
    if len(entries) <= 1:
        return dig(entries, 0)
    for entry in entries:
        if model and model in (dig(entry, key), *_listed(entry, "aliases")):
            return entry
    names = [str(dig(entry, key)) for entry in entries]
    raise UsageError(
        f"That server has no model named {model!r}." if model else "That server has several models.",
        f"{did_you_mean(model or '', names)}Give one as MODEL: {', '.join(names[:20])}.",
    )


def _tokenizes(client: Client) -> bool:
    try:
        client.tokenize("a")
    except ServerError:
        return False
    return True


def _refused_fields(client: Client) -> frozenset[str]:
    """Finds the optional fields that a strict server will not take. A lenient one is asked only once."""

    def refuses(fields: Mapping[str, Any]) -> bool:
        try:
            client.post(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **fields})
        except ServerError as error:
            return error.refused
        return False

    if not refuses(_OPTIONAL_FIELDS) or refuses({}):
        return frozenset()
    return frozenset(field for field, value in _OPTIONAL_FIELDS.items() if refuses({field: value}))


def discover(http: httpx.Client, model: str | None = None) -> Target:
    """Asks a server about itself. If it is onebit, its plan has the last word."""
    client = Client(http)
    models = _listed(_lookup(client, "/v1/models"), "data")
    own = _pick(_listed(_lookup(client, "/onebit/status"), "models"), "name", model)
    listed = None if own else _pick(models, "id", model)
    name = dig(own, "name") or model or dig(listed, "id")
    client = replace(client, model=name if isinstance(name, str) else None)
    plan = dig(own, "plan")
    tokenizes = _tokenizes(client)  # First, because it waits for a model that is loaded on demand.
    props = _lookup(client, "/props")
    slots = first_count(dig(props, "total_slots"))
    native = tokenizes and slots is not None
    if not native and dig(plan, "mode") in (None, "chat"):
        client = replace(client, refused_fields=_refused_fields(client))
    tools = dig(props, "chat_template_caps", "supports_tool_calls")
    context = first_count(
        dig(props, "default_generation_settings", "n_ctx"),
        dig(listed, "max_model_len"),
        dig(listed, "context_length"),
    )
    target = Target(
        replace(client, native=native),
        slots=slots,
        ctx_per_slot=context or None,
        tools=tools if isinstance(tools, bool) else None,
        build=dig(props, "build_info"),
        model_path=path if isinstance(path := dig(props, "model_path"), str) else None,
    )
    if isinstance(plan, dict):
        return replace(
            target,
            slots=plan["slots"],
            ctx_per_slot=min(plan["ctx_per_slot"], target.ctx_per_slot or plan["ctx_per_slot"]),
            ubatch_size=plan["ubatch_size"],
            device=plan["device"],
            mode=plan["mode"],
            speculation=plan["speculation"] or "none",
            repeatable=plan["repeatable"],
            plan=plan,
        )
    drafts = dig(_lookup(client, "/slots"), 0, "speculative") if native else None
    return replace(target, speculation="none") if drafts is False else target
