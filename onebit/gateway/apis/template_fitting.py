"""Fitting a conversation to a chat template, so that all of it reaches the model or the client is told.

What is done to a turn depends on the template and on the turns before it. A conversation that grows is therefore
adapted as it was before, and keeps its place in the prompt cache.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

from onebit.engines.capabilities import Template
from onebit.gateway.apis.request_editor import Json, RequestEditor, are_the_same, map_list
from onebit.gateway.apis.turns import CALL, INSTRUCTION, RESULT, USER, Content, Role, Turns, type_of
from onebit.gateway.errors import ApiError
from onebit.wire import dumps, json_object

_OTHER_TEMPLATE = "Use another model, or give this one another template with `-- --chat-template-file FILE`."
_SHORT_ID_LENGTH = 9
_PLURALS = {"image": "images", "audio": "audio", "video": "video", "file": "files"}


@dataclass(slots=True)
class _Turn:
    item: Any
    role: Role
    added: list[Content] | None = None
    """What is to go at its end. It is joined once, so that many additions cost no more than their length."""

    def add(self, contents: list[Content]) -> None:
        self.added = self.added or []
        self.added += contents


def depends_on_template(editor: RequestEditor, turns: Turns) -> bool:
    """False for a lone text from the user, which every chat template takes."""
    document, items = editor.document, editor.list_at(turns.key)
    if document.get("tools") or document.get(turns.instruction_key or "") or len(items) > 1:
        return True
    return any(turns.role(item) is not USER or isinstance(item.get("content"), list) for item in items)


def fit(editor: RequestEditor, turns: Turns, template: Template, media: frozenset[str] | None) -> None:
    """Raises ApiError where something that the answer depends on cannot reach the model."""
    given = editor.document.get(turns.key)
    items = [{"role": "user", "content": given}] if isinstance(given, str) and turns.key == "input" else given
    if not isinstance(items, list):
        return
    fitter = _Fitter(editor, turns, template)
    conversation = [_Turn(item, turns.role(item)) for item in items]
    fitter.check_tools(conversation)
    part_types = turns.part_types(items)
    if media is not None and any(turns.media[each] not in media for each in part_types & turns.media.keys()):
        fitter.replace_media(conversation, media)
    if "tool_reference" in part_types and not template.tool_references:
        fitter.replace_tool_references(conversation)
    if not template.any_arguments:
        fitter.mend_arguments(conversation)
    opening = list(takewhile(lambda turn: turn.role is INSTRUCTION, conversation))
    arranged = fitter.arrange(fitter.fit_opening(opening), conversation[len(opening) :])
    fitted = [turns.extend(turn.item, turn.added) if turn.added else turn.item for turn in arranged]
    if fitter.rewords:
        fitted = [fitter.reword(item, turn.role) for item, turn in zip(fitted, arranged, strict=True)]
    if not are_the_same(fitted, items):
        editor.set(turns.key, fitted)


class _Fitter:
    def __init__(self, editor: RequestEditor, turns: Turns, template: Template) -> None:
        self._draft, self._turns, self._template = editor, turns, template
        has_tools = template.tools and bool(editor.document.get("tools"))
        self._parts_hide_tools = has_tools and not template.tools_beside_parts
        takes_any_wording = template.developer_role and template.any_call_id and template.several_parts
        self.rewords = self._parts_hide_tools or not takes_any_wording

    def check_tools(self, conversation: list[_Turn]) -> None:
        template, editor = self._template, self._draft
        if not template.results and any(turn.role is RESULT for turn in conversation):
            raise ApiError(
                400, f"The model's chat template has no place for a tool's result. {_OTHER_TEMPLATE}"
            )
        if not template.tools and editor.document.get("tools"):
            editor.note("tools-dropped")
        calls = [turn for turn in conversation if turn.role is CALL]
        if calls and not template.calls:
            editor.note("tool-calls-dropped")
        elif not template.parallel_calls and (
            any(self._turns.count_calls(turn.item) > 1 for turn in calls)
            or any(first.role is second.role is CALL for first, second in pairwise(conversation))
        ):
            editor.note("parallel-calls-dropped")

    def replace_media(self, conversation: list[_Turn], taken: frozenset[str]) -> None:
        """Puts a note where the model cannot read a part, or that part would fail every later turn too."""
        spoken = [turn for turn in conversation if turn.role not in (INSTRUCTION, RESULT)]
        unanswered = spoken[-1] if spoken and spoken[-1].role is USER else None

        def replace(part: Any, turn: _Turn) -> Any:
            medium = self._turns.media.get(type_of(part))
            if medium is None or medium in taken:
                return part
            if turn is unanswered:
                fix = "Send its text." if medium == "file" else "Serve a model with a projector (--mmproj)."
                raise ApiError(400, f"This model cannot read {_PLURALS[medium]}. {fix}")
            self._draft.note(f"{medium}-replaced")
            return self._turns.text_part(f"[{medium} left out: this model cannot read {_PLURALS[medium]}]")

        for turn in conversation:
            if turn.role in (USER, RESULT, INSTRUCTION):
                change = partial(map_list, change=partial(replace, turn=turn))
                turn.item = self._turns.map_content(turn.item, change)

    def replace_tool_references(self, conversation: list[_Turn]) -> None:
        """Such a template shows every tool at the start, so the name is enough."""

        def replace(part: Any) -> Any:
            if type_of(part) != "tool_reference":
                return part
            self._draft.note("tool-reference-as-text")
            return self._turns.text_part(f"You can call {part.get('tool_name') or part.get('name')}.\n")

        for turn in conversation:
            if turn.role is RESULT:
                turn.item = self._turns.map_content(turn.item, partial(map_list, change=replace))

    def mend_arguments(self, conversation: list[_Turn]) -> None:
        """Agents keep a call that a limit cut short in their history, where it would fail every later turn."""

        def mend(text: Any) -> Any:
            if not isinstance(text, str) or json_object(text.encode()) is not None:
                return text
            self._draft.note("arguments-mended")
            return dumps({"invalid_json": text} if text.strip() else {}).decode()

        for turn in conversation:
            if turn.role is CALL:
                turn.item = self._turns.map_arguments(turn.item, mend)

    def fit_opening(self, opening: list[_Turn]) -> list[_Turn]:
        """Fits the instructions that come before the first turn."""
        editor, template, key = self._draft, self._template, self._turns.instruction_key or ""
        given = editor.document.get(key) if key else None
        # The engine makes a first instruction even of an empty field, and the next is then a second one.
        in_field = [given] if given or (given is not None and opening) else []
        contents = [*in_field, *(turn.item.get("content") for turn in opening)]
        if contents and not template.first_instruction:
            editor.note("instruction-as-user")
            merged = _Turn({"role": "user", "content": self._marked(contents)}, USER)
        elif len(contents) > 1 and not template.several_instructions:
            editor.note("instructions-merged")
            merged = _Turn({"role": "system", "content": self._turns.join(contents)}, INSTRUCTION)
        else:
            return opening
        if key:
            editor.remove(key)
        return [merged]

    def _marked(self, contents: list[Content]) -> Content:
        """Words instructions so that the model can tell them from the turn that carries them."""
        if not self._template.user_text:
            raise ApiError(
                400, f"The model's chat template has no place for this instruction. {_OTHER_TEMPLATE}"
            )
        return self._turns.join(["<system>", self._turns.join(contents), "</system>"], gap="\n")

    def arrange(self, done: list[_Turn], rest: list[_Turn]) -> list[_Turn]:
        """Adds each later turn to `done`. An instruction never comes between a call and its result."""
        waiting: list[_Turn] = []
        for turn in rest:
            if turn.role is INSTRUCTION and self._must_move(done[-1]):
                waiting.append(turn)
                continue
            if waiting and not (turn.role is RESULT or turn.role is done[-1].role is CALL):
                self._add_instructions(done, waiting)
                waiting = []
            if turn.role is USER:
                self._add_user(done, turn)
            elif turn.role is RESULT and not self._template.message_before_result:
                self._add_result_first(done, turn)
            else:
                done.append(turn)
        if waiting:
            self._add_instructions(done, waiting)
        return done

    def _must_move(self, before: _Turn) -> bool:
        """Whether an instruction that follows this turn cannot stay as it is."""
        hides_result = before.role is CALL and not self._template.message_before_result
        return hides_result or not self._template.late_instructions

    def _add_result_first(self, done: list[_Turn], turn: _Turn) -> None:
        result, said = self._turns.split_result(turn.item)
        done.append(_Turn(result, RESULT))
        if said:
            self._draft.note("result-put-first")
            self._add_user(done, _Turn(said, USER))

    def _add_user(self, done: list[_Turn], turn: _Turn) -> None:
        before = done[-1].role if done else None
        if before is USER and not self._template.repeated_users:
            self._draft.note("user-turns-merged")
        elif before is RESULT and not self._template.user_after_result:
            self._draft.note("user-turn-in-result")
        else:
            done.append(turn)
            return
        done[-1].add([turn.item.get("content")])

    def _add_instructions(self, done: list[_Turn], instructions: list[_Turn]) -> None:
        template, before = self._template, done[-1]
        if template.late_instructions:
            self._draft.note("result-put-first")
            done += instructions
            return
        marked = [self._marked([each.item.get("content")]) for each in instructions]
        user_may_follow = template.user_after_result and template.reasoning_outlasts_user
        if before.role is RESULT and not user_may_follow:
            self._draft.note("instruction-in-result")
        else:
            self._draft.note("instruction-as-user")
            if before.role is not USER:
                done.append(_Turn({"role": "user", "content": ""}, USER))
        done[-1].add(marked)

    def reword(self, item: Json, role: Role) -> Json:
        template, turns = self._template, self._turns
        if role is INSTRUCTION and item["role"] != "system" and not template.developer_role:
            self._draft.note("developer-as-system")
            item = item | {"role": "system"}
        if role in (CALL, RESULT) and not template.any_call_id:
            item = turns.map_call_ids(item, self._short_id)
        if role is USER and self._parts_hide_tools:
            item = turns.map_content(item, self._as_plain_text)
        elif role in (INSTRUCTION, USER, RESULT) and not template.several_parts:
            item = turns.map_content(item, self._in_one_part)
        return item

    def _short_id(self, given: Any) -> Any:
        if not isinstance(given, str) or (len(given) == _SHORT_ID_LENGTH and given.isalnum()):
            return given
        self._draft.note("call-ids-shortened")
        return hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def _as_plain_text(self, content: Content) -> Content:
        if isinstance(content, list):
            self._draft.note("parts-joined")
            content = self._turns.join(content)
        if isinstance(content, list) or not self._turns.keeps_plain_text:
            self._draft.note("tools-dropped")
        return content

    def _in_one_part(self, content: Content) -> Content:
        if not isinstance(content, list) or len(content) < 2:
            return content
        if (joined := self._turns.join(content)) == content:  # Such as one text beside an image.
            return content
        self._draft.note("parts-joined")
        return joined
