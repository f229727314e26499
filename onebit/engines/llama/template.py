"""Learning what llama-server's chat template does, by having it render conversations made of markers."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.engines.capabilities import Template
from onebit.engines.running import RunningEngine, ask_json
from onebit.plan.values import Plan

Message = dict[str, Any]

_SECONDS = 60
_LONGEST_TEMPLATE = 1 << 20
_MARKER = re.compile("probe(?:Tool|System|Developer|Late|User|Next|Answer|Thought|Call|Other|Result|One|Two)")
"""Each is listed, since a template may put another word straight after it."""


def _says(role: str, *markers: str) -> Message:
    parts = [{"type": "text", "text": marker} for marker in markers]
    return {"role": role, "content": markers[0] if len(markers) == 1 else parts}


def _calls(*markers: str, prefix: str = "") -> Message:
    """Some templates take only ids of nine letters and digits."""
    calls = [
        {
            "id": f"{prefix}call0000{at}",
            "type": "function",
            "function": {"name": "look", "arguments": f'{{"at":"{each}"}}'},
        }
        for at, each in enumerate(markers)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(*markers: str, at: int = 0, prefix: str = "") -> Message:
    return _says("tool", *markers) | {"tool_call_id": f"{prefix}call0000{at}"}


_PARAMETERS = {
    "type": "object",
    "properties": {"at": {"type": "string", "description": "Where."}},
    "required": ["at"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "probeTool", "parameters": _PARAMETERS}}
]
_SYSTEM, _DEVELOPER = _says("system", "probeSystem"), _says("developer", "probeDeveloper")
_USER, _NEXT_USER = _says("user", "probeUser"), _says("user", "probeNext")
_ANSWER, _CALL, _RESULT = _says("assistant", "probeAnswer"), _calls("probeCall"), _result("probeResult")


class TemplateProber:
    def __init__(self, engine: RunningEngine) -> None:
        self._engine = engine
        self._takes_tools = self._takes_results = False

    async def _markers(self, *messages: Message, tools: bool = True) -> list[str]:
        """The markers in the rendered prompt, in order. None are there if the template raises."""
        body = {"messages": messages, "tools": _TOOLS} if tools else {"messages": messages}
        rendered = await ask_json(self._engine, "/apply-template", body, timeout=_SECONDS)
        return _MARKER.findall(str(rendered.get("prompt")))

    async def _keeps(self, *messages: Message, in_order: bool = False) -> bool:
        """Whether every message's content is rendered, both with tools and without."""
        wanted = _MARKER.findall(str([message["content"] for message in messages]))
        has_result = any(message["role"] == "tool" for message in messages)
        if has_result and not self._takes_results:
            return True  # Such a conversation is refused for its result, whatever else it holds.
        for tools in {self._takes_tools} if has_result else {False, self._takes_tools}:
            found = [each for each in await self._markers(*messages, tools=tools) if each in wanted]
            if (found != wanted) if in_order else (set(found) != set(wanted)):
                return False
        return True

    async def _keeps_late(self, instruction: Message) -> bool:
        return (
            await self._keeps(_USER, instruction, in_order=True)
            and await self._keeps(_USER, _ANSWER, instruction, _NEXT_USER, in_order=True)
            and await self._keeps(_USER, _CALL, _RESULT, instruction, in_order=True)
        )

    async def _reasoning_outlasts_user(self) -> bool:
        turns = (_USER, _CALL | {"reasoning_content": "probeThought"}, _RESULT)
        before, after = await self._markers(*turns), await self._markers(*turns, _NEXT_USER)
        return "probeThought" in after or "probeThought" not in before

    async def _shows_references(self) -> bool:
        referring = _RESULT | {"content": [{"type": "tool_reference", "name": "look"}]}
        plain, shown = [await self._markers(_USER, _CALL, each) for each in (_RESULT, referring)]
        return shown.count("probeTool") > plain.count("probeTool")

    async def learn(self) -> Template:
        plain = await self._markers(_SYSTEM, _USER, tools=False) or await self._markers(_USER, tools=False)
        if not plain:
            return Template()  # It takes no ordinary chat, and will tell each client why.
        offered, used = await self._markers(_USER), await self._markers(_USER, _CALL, _RESULT)
        both = await self._markers(_USER, _calls("probeCall", "probeOther"), _RESULT, _result("-", at=1))
        self._takes_tools, self._takes_results = bool(offered), "probeResult" in used
        developer = await self._keeps(_DEVELOPER, _USER)
        roles = ("system", "developer") if developer else ("system",)
        others = [_says(role, "probeLate") for role in roles]
        late = all([await self._keeps_late(each) for each in others])
        between = [_NEXT_USER, *others] if late else [_NEXT_USER]
        return Template(
            first_instruction=await self._keeps(_SYSTEM, _USER)
            and await self._keeps(_SYSTEM, _USER, _CALL, _RESULT),
            developer_role=developer,
            several_instructions=all([await self._keeps(_SYSTEM, each, _USER) for each in others]),
            late_instructions=late,
            user_text="probeUser" in plain,
            repeated_users=await self._keeps(_USER, _NEXT_USER),
            several_parts=await self._keeps(_says("system", "probeOne", "probeTwo"), _USER)
            and await self._keeps(_says("user", "probeOne", "probeTwo"))
            and await self._keeps(_USER, _CALL, _result("probeOne", "probeTwo")),
            tools="probeTool" in offered,
            tools_beside_parts="probeTool" in await self._markers(_says("user", "probeOne", "probeTwo")),
            calls="probeCall" in used,
            parallel_calls="probeOther" in both,
            results=self._takes_results,
            any_call_id=await self._keeps(
                _USER, _calls("probeCall", prefix="call_"), _result("probeResult", prefix="call_")
            ),
            any_arguments=await self._keeps(_USER, _calls('cut"short'), _RESULT),
            tool_references=await self._shows_references(),
            message_before_result=all([await self._keeps(_USER, _CALL, each, _RESULT) for each in between]),
            user_after_result=await self._keeps(_USER, _CALL, _RESULT, _NEXT_USER),
            reasoning_outlasts_user=await self._reasoning_outlasts_user(),
        )


def template_source(plan: Plan) -> str:
    values = dict(zip(plan.argv, plan.argv[1:], strict=False))
    if file := values.get("--chat-template-file"):
        with suppress(OSError), Path(file).open(errors="replace") as opened:
            return opened.read(_LONGEST_TEMPLATE)
    keys = ("tokenizer.chat_template", "tokenizer.chat_template.tool_use")
    return values.get("--chat-template") or "".join(str(plan.model.metadata.get(key, "")) for key in keys)
