"""Learning what llama-server's chat template does, by having it render conversations made of markers."""

import re
from typing import Any

from onebit.engines.capabilities import EFFORTS, Template
from onebit.engines.running import RunningEngine, ask_json

Message = dict[str, Any]

_SECONDS = 60
_MARKER = re.compile(
    "probe(?:Tool|System|Developer|Late|User|Next|Answer|Thought|Call|Other|Result|One|Two|Name)"
)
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
_THOUGHT = {"reasoning_content": "probeThought"}


class TemplateProber:
    def __init__(self, engine: RunningEngine) -> None:
        self._engine = engine
        self._takes_tools = self._takes_results = False

    async def _render(self, *messages: Message, **fields: Any) -> str:
        """Empty if the template raises."""
        rendered = await ask_json(
            self._engine, "/apply-template", {"messages": messages, **fields}, timeout=_SECONDS
        )
        return str(rendered.get("prompt") or "")

    async def _markers(self, *messages: Message, tools: bool = True) -> list[str]:
        """The markers in the rendered prompt, in order."""
        return _MARKER.findall(await self._render(*messages, **({"tools": _TOOLS} if tools else {})))

    async def _keeps(self, *messages: Message, in_order: bool = False) -> bool:
        """Whether every message's content is rendered, both with tools and without."""
        wanted = _MARKER.findall(str([message["content"] for message in messages]))
        has_result = any(message["role"] == "tool" for message in messages)
        if has_result and not self._takes_results:
            return True  # It will be given calls and results as text.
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
        turns = (_USER, _CALL | _THOUGHT, _RESULT)
        before, after = await self._markers(*turns), await self._markers(*turns, _NEXT_USER)
        return "probeThought" in after or "probeThought" not in before

    async def _shows_references(self) -> bool:
        referring = _RESULT | {"content": [{"type": "tool_reference", "name": "look"}]}
        plain, shown = [await self._markers(_USER, _CALL, each) for each in (_RESULT, referring)]
        return shown.count("probeTool") > plain.count("probeTool")

    async def _shows_both(self, call: Message) -> bool:
        """Whether a turn's text and its call are both rendered, with tools and without."""
        found = [await self._markers(_USER, call, _RESULT, tools=tools) for tools in (True, False)]
        return all({"probeAnswer", "probeCall"} <= set(each) for each in found)

    async def _keeps_parts_apart(self) -> bool:
        parts = ("probeOne", "probeTwo")
        for turns in (
            (_says("system", *parts), _USER),
            (_says("user", *parts),),
            (_USER, _CALL, _result(*parts)),
        ):
            if not await self._keeps(*turns) or "".join(parts) in await self._render(*turns):
                return False
        return True

    async def _with_effort(self, effort: str) -> str:
        return await self._render(
            _USER, chat_template_kwargs={"enable_thinking": True, "reasoning_effort": effort}
        )

    async def _efforts(self) -> tuple[str, ...]:
        """A template that writes any word into the prompt says nothing of those that its model knows."""
        if "probeEffort" in await self._with_effort("probeEffort"):
            return ("low", "medium", "high")
        prompts = {effort: await self._with_effort(effort) for effort in EFFORTS}
        return tuple(each for each in EFFORTS if prompts[each]) if len(set(prompts.values())) > 1 else ()

    async def _reads_effort_field(self, efforts: tuple[str, ...]) -> bool:
        """If the field changes no prompt, it is unread, unless there is nothing that it could change."""
        prompts = {await self._render(_USER, reasoning_effort=each) for each in ("none", *efforts)}
        thoughtless = await self._render(_USER, chat_template_kwargs={"enable_thinking": False})
        return len(prompts) > 1 if efforts else prompts == {thoughtless}

    async def learn(self) -> Template:
        plain = await self._markers(_SYSTEM, _USER, tools=False) or await self._markers(_USER, tools=False)
        if not plain:
            return Template()  # It takes no ordinary chat, and will tell each client why.
        offered, used = await self._markers(_USER), await self._markers(_USER, _CALL, _RESULT)
        both = await self._markers(_USER, _calls("probeCall", "probeOther"), _RESULT, _result("-", at=1))
        self._takes_tools, self._takes_results = bool(offered), {"probeCall", "probeResult"} <= set(used)
        developer = await self._keeps(_DEVELOPER, _USER)
        roles = ("system", "developer") if developer else ("system",)
        others = [_says(role, "probeLate") for role in roles]
        late = all([await self._keeps_late(each) for each in others])
        between = [_NEXT_USER, *others] if late else [_NEXT_USER]
        efforts = await self._efforts()
        return Template(
            first_instruction=await self._keeps(_SYSTEM, _USER)
            and await self._keeps(_SYSTEM, _USER, _CALL, _RESULT),
            developer_role=developer,
            several_instructions=all([await self._keeps(_SYSTEM, each, _USER) for each in others]),
            late_instructions=late,
            user_text="probeUser" in plain,
            repeated_users=await self._keeps(_USER, _NEXT_USER),
            no_user_first=await self._keeps(_SYSTEM)
            and await self._keeps(_ANSWER)
            and await self._keeps(_ANSWER, _USER)
            and await self._keeps(_SYSTEM, _CALL, _RESULT),
            names="probeName" in await self._markers(_USER | {"name": "probeName"}, tools=False),
            several_parts=await self._keeps_parts_apart(),
            tools="probeTool" in offered,
            tools_beside_parts="probeTool" in await self._markers(_says("user", "probeOne", "probeTwo")),
            parallel_calls="probeOther" in both,
            text_beside_calls=await self._shows_both(_CALL | _ANSWER),
            text_beside_reasoned_calls=await self._shows_both(_CALL | _ANSWER | _THOUGHT),
            text_beside_reasoning=await self._keeps(_USER, _ANSWER | _THOUGHT, _NEXT_USER),
            call_after_answer=await self._keeps(
                _USER, _ANSWER, _CALL, _RESULT, _says("assistant", "probeLate"), _NEXT_USER, in_order=True
            ),
            results=self._takes_results,
            any_call_id=await self._keeps(
                _USER, _calls("probeCall", prefix="call_"), _result("probeResult", prefix="call_")
            ),
            any_arguments=await self._keeps(_USER, _calls('cut"short'), _RESULT),
            tool_references=await self._shows_references(),
            message_before_result=all([await self._keeps(_USER, _CALL, each, _RESULT) for each in between]),
            user_after_result=await self._keeps(_USER, _CALL, _RESULT, _NEXT_USER),
            reasoning_outlasts_user=await self._reasoning_outlasts_user(),
            efforts=efforts,
            effort_field=await self._reads_effort_field(efforts),
        )
