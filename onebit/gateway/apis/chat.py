"""OpenAI's chat API. Every conversation reaches the engine in it, so this is where one is adapted."""

from onebit.config.presets import TEMPLATE_ARGUMENTS
from onebit.engines.capabilities import EFFORTS, Template
from onebit.gateway.apis import media, template_fitting, tools, truncation
from onebit.gateway.apis.answers import ChoiceRewriter
from onebit.gateway.apis.base import EngineApi
from onebit.gateway.apis.completions import Completions
from onebit.gateway.apis.messages import CALL, USER, add_instruction, role_of
from onebit.gateway.apis.presets import (
    EFFORT,
    THINKING_SWITCH,
    apply_defaults,
    read_field,
    with_value,
    write_field,
)
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import Json, dig

_ADAPTED_FIELDS = frozenset(("tools", "tool_choice", "response_format", "verbosity"))
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}


class _RoleFirst(ChoiceRewriter):
    """The engine names the role with its first token, and so not at all if that is half a character."""

    def __init__(self, choices: object) -> None:
        self._choices = choices if isinstance(choices, int) else 1
        self._begun: set[int] = set()

    def change(self, choice: Json) -> bool:
        if (index := choice.get("index", 0)) in self._begun:
            return False
        self._begun.add(index)
        delta = choice.setdefault("delta", {})
        lacks_role = "role" not in delta
        delta.setdefault("role", "assistant")
        return lacks_role

    def rewrite_events(self, data: bytes) -> bytes:
        return super().rewrite_events(data) if len(self._begun) < self._choices else data

    def rewrite_body(self, body: bytes) -> bytes:
        return body


def _add_instructions(editor: RequestEditor) -> None:
    """Puts into words what is meant for the model, and what the engine would not show it."""
    document = editor.document
    meant = {
        "verbosity": _VERBOSITY.get(str(document.get("verbosity"))),
        "description": dig(document.get("response_format") or {}, "json_schema", "description"),
    }
    for field, text in meant.items():
        if text and isinstance(text, str):
            add_instruction(editor, text)
            editor.note("instruction-added", field)


def _fit_effort(editor: RequestEditor, template: Template) -> None:
    asked = read_field(editor.document, EFFORT)
    if asked == "none" and not template.effort_field:
        write_field(editor, THINKING_SWITCH, False)
        editor.note("effort-as-argument")
    if asked not in EFFORTS:
        return
    if not template.efforts:
        editor.note("option-ignored", "effort")
        return
    # Of two that are as near, the higher.
    nearest = min(
        reversed(template.efforts), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked))
    )
    if nearest != asked:
        write_field(editor, EFFORT, nearest)
        editor.note("effort", nearest)
    if not template.effort_field and "reasoning_effort" in editor.document:
        editor.document = with_value(editor.document, (TEMPLATE_ARGUMENTS, *EFFORT), nearest)
        editor.note("effort-as-argument")


def _check_tools(editor: RequestEditor, template: Template) -> None:
    if template.tools or not editor.document.get("tools"):
        return
    if editor.document.get("tool_choice") != "none":
        # Ollama's clients look for its words, and then ask again without tools.
        lack = "This model does not support tools: its chat template has no place for them."
        raise ApiError(400, f"{lack} Send none. {template_fitting.OTHER_TEMPLATE}")
    editor.note("tools-dropped")


def _is_plain(editor: RequestEditor) -> bool:
    """Whether it is a lone text from the user, with no field that is adapted. Every chat template takes that."""
    messages = editor.list_at("messages")
    if (
        len(messages) != 1
        or not _ADAPTED_FIELDS.isdisjoint(editor.document)
        or read_field(editor.document, EFFORT)
    ):
        return False
    return (
        role_of(messages[0]) is USER and len(messages[0]) == 2 and isinstance(messages[0].get("content"), str)
    )


def _adapt_to_llama_server(editor: RequestEditor, is_plain: bool) -> None:
    """Another server has its own verdict on each of these fields."""
    document, verdicts = editor.document, VERDICTS["chat"]
    if document.get("stream") is True and not editor.rewriters:
        editor.rewrite_answer(_RoleFirst(document.get("n_cmpl") or document.get("n")))
    if editor.llama_fields:
        editor.document = document | editor.llama_fields
    if not editor.repairs:
        return
    verdicts.check(editor)
    if not is_plain:
        messages = editor.list_at("messages")
        calls = [call for each in messages if role_of(each) is CALL for call in each["tool_calls"]]
        for scope, objects in (("message", messages), ("call", calls), ("tool", editor.list_at("tools"))):
            verdicts.check_each(editor, scope, objects)
        _add_instructions(editor)
        tools.narrow_choice(editor)
        tools.offer_schema_as_tool(editor)


class Chat(EngineApi):
    path = "/v1/chat/completions"
    conversation_key = "messages"
    last_event = Completions.last_event

    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        apply_defaults(editor, engine.plan)
        is_plain = _is_plain(editor)
        if engine.capabilities.is_llama_server:
            _adapt_to_llama_server(editor, is_plain)
        elif editor.repairs:
            tools.narrow_choice(editor)
        template = None
        if engine.plan.settings.adapt and not is_plain:
            template = await engine.template()
            _check_tools(editor, template)
            _fit_effort(editor, template)
            await media.replace_unreadable(editor, engine)

        def fit(each: RequestEditor) -> None:
            if template:
                template_fitting.fit(each, template)

        if editor.may_truncate:
            await truncation.cut_conversation(editor, engine, self.path, fit)
        fit(editor)


CHAT = Chat()
