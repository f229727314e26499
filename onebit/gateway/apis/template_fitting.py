"""Fitting a conversation to a chat template, so that all of it reaches the model or the client is told.

What is done to a turn depends on the template and on the turns before it. A conversation that grows is therefore
adapted as it was before, and keeps its place in the prompt cache.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from onebit.engines.capabilities import Template
from onebit.gateway.apis import history
from onebit.gateway.apis.messages import (
    ASSISTANT,
    CALL,
    INSTRUCTION,
    OTHER,
    RESULT,
    USER,
    Content,
    Role,
    join,
    tagged,
    text_part,
)
from onebit.gateway.apis.request_editor import RequestEditor, are_the_same, changed_at, map_list, type_of
from onebit.gateway.errors import ApiError
from onebit.wire import Json, dig, dumps, json_object

OTHER_TEMPLATE = "Use another model, or give this one another template with `-- --chat-template-file FILE`."
_SHORT_ID_LENGTH = 9
_GO_ON = "Continue."


@dataclass(slots=True)
class _Turn:
    role: Role
    message: Any
    added: list[Content] | None = None
    """What is to go at its end. It is joined once, so that many additions cost no more than their length."""

    def add(self, contents: list[Content]) -> None:
        self.added = self.added or []
        self.added += contents

    def finished(self) -> Any:
        if not self.added:
            return self.message
        return self.message | {"content": join([self.message.get("content"), *self.added])}


def _user(content: Content) -> _Turn:
    return _Turn(USER, {"role": "user", "content": content})


def fit(editor: RequestEditor, template: Template) -> None:
    """Raises ApiError where something that the answer depends on cannot reach the model."""
    given = editor.list_at("messages")
    if not given:
        return
    fitter = _Fitter(editor, template)
    turns = [_Turn(role, fitter.reword(role, message)) for role, message in history.mended_turns(editor)]
    if not template.results:
        turns = [fitter.tools_as_text(turn) for turn in turns]
    elif not (template.parallel_calls and template.text_beside_calls):
        turns = list(fitter.split_calls(turns))
    opening = list(takewhile(lambda turn: turn.role is INSTRUCTION, turns))
    arranged = fitter.arrange(fitter.fit_opening(opening), turns[len(opening) :])
    fitted = [turn.finished() for turn in arranged]
    if not are_the_same(fitted, given):
        editor.set("messages", fitted)


class _Fitter:
    def __init__(self, editor: RequestEditor, template: Template) -> None:
        self._editor, self._template = editor, template
        self._parts_hide_tools = bool(editor.document.get("tools")) and not template.tools_beside_parts

    def reword(self, role: Role, message: Json) -> Json:
        """Makes the changes that concern one message alone."""
        template = self._template
        if role is OTHER:
            return message
        if isinstance(message.get("content"), list):
            message = changed_at(message, "content", partial(self._fit_parts, role))
        if role is ASSISTANT:
            return message if template.text_beside_reasoning else self._reasoning_in_text(message)
        if role is CALL:
            if template.text_beside_calls and not template.text_beside_reasoned_calls:
                message = self._reasoning_in_text(message)
            return changed_at(message, "tool_calls", lambda calls: map_list(calls, self._fit_call))
        if role is RESULT:
            return message if template.any_call_id else changed_at(message, "tool_call_id", self._short_id)
        if (name := message.get("name")) and not template.names:
            self._editor.note("name-as-text")
            message = message | {"content": join([f"{name}:", message["content"]], gap=" ")}
        if message["role"] == "developer" and not template.developer_role:
            self._editor.note("developer-as-system")
            message = message | {"role": "system"}
        return message

    def _fit_parts(self, role: Role, parts: list[Any]) -> Content:
        if not self._template.tool_references:
            parts = map_list(parts, self._reference_as_text)
        hides_tools = role is USER and self._parts_hide_tools
        if not (hides_tools or (len(parts) > 1 and not self._template.several_parts)):
            return parts
        if hides_tools and isinstance(join([parts]), list):
            raise ApiError(400, f"The model's chat template hides tools beside an image. {OTHER_TEMPLATE}")
        if (joined := join([parts])) == parts:  # Such as one text beside an image.
            return parts
        self._editor.note("parts-joined")
        return joined

    def _reference_as_text(self, part: Any) -> Any:
        """Such a template shows every tool at the start, so the name is enough."""
        if type_of(part) != "tool_reference":
            return part
        self._editor.note("tool-reference-as-text")
        return text_part(f"You can call {part.get('name')}.")

    def _reasoning_in_text(self, message: Json) -> Json:
        """Such a template has one place for both."""
        if not all(both := [message.get("reasoning_content"), message.get("content")]):
            return message
        self._editor.note("reasoning-in-text")
        return {key: each for key, each in message.items() if key != "reasoning_content"} | {
            "content": join(both)
        }

    def _fit_call(self, call: Json) -> Json:
        """Agents keep a call that a limit cut short in their history, where it would fail every later turn."""
        text = None if self._template.any_arguments else dig(call, "function", "arguments")
        if isinstance(text, str) and json_object(text.encode()) is None:
            self._editor.note("arguments-mended")
            mended = dumps({"invalid_json": text} if text.strip() else {}).decode()
            call = call | {"function": call["function"] | {"arguments": mended}}
        return call if self._template.any_call_id else changed_at(call, "id", self._short_id)

    def _short_id(self, given: Any) -> Any:
        if not isinstance(given, str) or (len(given) == _SHORT_ID_LENGTH and given.isalnum()):
            return given
        self._editor.note("call-ids-shortened")
        return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def tools_as_text(self, turn: _Turn) -> _Turn:
        """For a template that has no place for earlier calls and their results."""
        if turn.role is RESULT:
            return _Turn(USER, history.result_as_text(self._editor, turn.message))
        if turn.role is not CALL:
            return turn
        self._editor.note("call-as-text")
        calls = [each.get("function") for each in turn.message["tool_calls"]]
        lines = [f"[called {dig(each, 'name')} with {dig(each, 'arguments')}]" for each in calls]
        rest = {key: value for key, value in turn.message.items() if key != "tool_calls"}
        return _Turn(ASSISTANT, rest | {"content": join([rest.get("content"), *lines])})

    def split_calls(self, turns: list[_Turn]) -> Iterator[_Turn]:
        """Gives a turn of their own to the text beside a call, and to later calls, as the template needs."""
        later: list[Json] = []
        for turn in turns:
            if turn.role is CALL and turn.message.get("content") and not self._template.text_beside_calls:
                self._editor.note("calls-split")
                yield _Turn(ASSISTANT, {"role": "assistant", "content": turn.message["content"]})
                turn.message = turn.message | {"content": ""}
            if turn.role is CALL and turn.message["tool_calls"][1:] and not self._template.parallel_calls:
                self._editor.note("calls-split")
                *later, first = reversed(turn.message["tool_calls"])
                turn.message = turn.message | {"tool_calls": [first]}
            yield turn
            if turn.role is RESULT and later:
                yield _Turn(CALL, {"role": "assistant", "content": "", "tool_calls": [later.pop()]})

    def fit_opening(self, opening: list[_Turn]) -> list[_Turn]:
        """Fits the instructions that come before the first turn."""
        contents = [turn.message["content"] for turn in opening]
        if contents and not self._template.first_instruction:
            self._editor.note("instruction-as-user")
            return [_user(self._marked(contents))]
        if len(contents) > 1 and not self._template.several_instructions:
            self._editor.note("instructions-merged")
            return [_Turn(INSTRUCTION, {"role": "system", "content": join(contents)})]
        return opening

    def _marked(self, contents: list[Content]) -> Content:
        if not self._template.user_text:
            raise ApiError(
                400, f"The model's chat template has no place for this instruction. {OTHER_TEMPLATE}"
            )
        return tagged("system", join(contents))

    def arrange(self, done: list[_Turn], rest: list[_Turn]) -> list[_Turn]:
        """Adds each later turn to `done`. What may not come between a call and its results waits for them."""
        first = {turn.role for turn in (*done[-1:], *rest[:1])}
        if not first or not (USER in first or OTHER in first or self._template.no_user_first):
            self._editor.note("user-turn-added")
            done.append(_user(_GO_ON))
        waiting: list[_Turn] = []
        results_due = 0
        for turn in rest:
            if turn.role is CALL or turn.role is RESULT:
                results_due = len(turn.message["tool_calls"]) if turn.role is CALL else results_due - 1
            elif results_due > 0 and not self._may_precede_result(turn):
                self._editor.note("result-put-first")
                waiting.append(turn)
                continue
            self._add(done, turn)
            if waiting and not results_due:
                for each in waiting:
                    self._add(done, each)
                waiting = []
        return done

    def _may_precede_result(self, turn: _Turn) -> bool:
        template = self._template
        return template.message_before_result and (turn.role is not INSTRUCTION or template.late_instructions)

    def _add(self, done: list[_Turn], turn: _Turn) -> None:
        template, before = self._template, done[-1].role if done else None
        if turn.role is INSTRUCTION and not template.late_instructions:
            self._add_instruction(done, turn)
        elif turn.role is USER and before is USER and not template.repeated_users:
            self._editor.note("user-turns-merged")
            done[-1].add([turn.message["content"]])
        elif turn.role is USER and before is RESULT and not template.user_after_result:
            self._editor.note("user-turn-in-result")
            done[-1].add([turn.message["content"]])
        elif before is ASSISTANT and turn.role is ASSISTANT:
            self._editor.note("answers-merged")
            done[-1].add([turn.message["content"]])
        elif before is ASSISTANT and turn.role is CALL and not template.call_after_answer:
            self._editor.note("user-turn-added")
            done += [_user(_GO_ON), turn]
        else:
            done.append(turn)

    def _add_instruction(self, done: list[_Turn], turn: _Turn) -> None:
        template, before = self._template, done[-1].role
        if before is RESULT and not (template.user_after_result and template.reasoning_outlasts_user):
            self._editor.note("instruction-in-result")
        else:
            self._editor.note("instruction-as-user")
            if before is not USER:
                done.append(_user(""))
        done[-1].add([self._marked([turn.message["content"]])])
