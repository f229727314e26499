"""The fields and types that the official SDKs know, named as `verdicts.yaml` names them."""

from fnmatch import fnmatchcase
from typing import Literal, get_args, get_origin

import ollama._types as ollama
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import input_token_count_params, response_create_params
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from onebit.gateway.apis.verdicts import VERDICTS, Verdict

REQUESTS = {
    "chat": [chat_create_params.CompletionCreateParamsStreaming],
    "completions": [completion_create_params.CompletionCreateParamsStreaming],
    "embeddings": [embedding_create_params.EmbeddingCreateParams],
    "responses": [
        response_create_params.ResponseCreateParamsStreaming,
        input_token_count_params.InputTokenCountParams,
    ],
    "messages": [
        message_create_params.MessageCreateParamsStreaming,
        message_count_tokens_params.MessageCountTokensParams,
        beta_message_create_params.MessageCreateParamsStreaming,
    ],
    "ollama": [ollama.ChatRequest, ollama.GenerateRequest, ollama.EmbedRequest, ollama.EmbeddingsRequest],
}
_SCOPE_OF_FIELD = {
    **dict.fromkeys(("system", "message.content", "block.content", "item.content", "item.output"), "block"),
    **dict.fromkeys(("tools", "tool.tools"), "tool"),
    "item.summary": "block",
    "messages": "message",
    "input": "item",
    "message.tool_calls": "call",
}
_TRANSLATED_WHOLE = {"ollama": {"call"}}
# The adapted types whose fields onebit reads one by one. The verdict on any other covers its fields.
_READ_BY_FIELD = """tool[namespace] tool[custom] item[custom_tool_call] item[custom_tool_call_output] block[document]
block[search_result] block[compaction] item[configuration_update] resumption[enabled] thinking[adaptive]""".split()


def _objects_in(hint):
    if is_typeddict(hint):
        return [get_type_hints(hint)]
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return [{name: field.annotation for name, field in hint.model_fields.items()}]
    return [each for inner in get_args(hint) for each in _objects_in(inner)]


def _literals_in(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [each for inner in get_args(hint) for each in _literals_in(inner)]


def row_of(api, name):
    """A name in the table may end in `*]`, for the dated versions of a tool."""
    rows = VERDICTS[api].by_name
    patterns = (each for each in rows if "*" in each and fnmatchcase(name, each.replace("[", "[[]")))
    return rows.get(name) or rows.get(next(patterns, None))


def _is_read_by_field(api, name):
    verdict = (row := row_of(api, name)) and row.verdict
    return verdict is Verdict.HONOURED or (name in _READ_BY_FIELD and verdict is not Verdict.REFUSED)


def _walk(api, hint, place, found):
    """Goes into what comes in lists, and into whatever else has a verdict within it."""
    scope, names = _SCOPE_OF_FIELD.get(place), VERDICTS[api].by_name
    if scope in _TRANSLATED_WHOLE.get(api, ()):
        return
    place = scope or place
    has_types = scope or any(name.startswith(f"{place}[") for name in names)
    if not (has_types or any(name.startswith(f"{place}.") for name in names)):
        return
    for fields in _objects_in(hint):
        tags = _literals_in(fields.get("role" if place == "message" else "type"))
        types = [f"{place}[{each}]" for each in tags] if has_types and api != "ollama" else []
        found.update(types)
        if types and not any(_is_read_by_field(api, each) for each in types):
            continue
        for name in fields.keys() - {"type"}:
            found.add(f"{place}.{name}")
            _walk(api, fields[name], f"{place}.{name}", found)


def known_to_sdk(api):
    found = set()
    for fields in (each for request in REQUESTS[api] for each in _objects_in(request)):
        for name, hint in fields.items():
            found.add(name)
            _walk(api, hint, name, found)
    return found
