"""Mending what stops, compaction and retries leave in a conversation, whatever the model's template.

What is done to a turn depends only on the turns up to the assistant's next. So a conversation that grows is mended as
it was before, and keeps its place in the prompt cache.
"""

from collections import defaultdict, deque
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

from onebit.gateway.apis.messages import (
    ASSISTANT,
    CALL,
    INSTRUCTION,
    OTHER,
    RESULT,
    USER,
    Role,
    join,
    role_of,
    tagged,
)
from onebit.gateway.apis.request_editor import RequestEditor, map_list, type_of
from onebit.wire import Json

Turn = tuple[Role, Any]

_NO_RESULT = {"role": "tool", "content": "[no result: the call was stopped, or its result was removed]"}


def _is_the_assistants(turn: Turn) -> bool:
    return turn[0] is ASSISTANT or turn[0] is CALL


def _is_blank(content: Any) -> bool:
    text = join([content]) if isinstance(content, list) else content
    return not text or (isinstance(text, str) and text.isspace())


def _plain(editor: RequestEditor, role: Role, message: Json) -> Json:
    """The engine takes no refusal, and no turn without content."""
    content = message.get("content")
    if role is ASSISTANT or role is CALL:
        parts = map_list(content, lambda part: part.get("refusal") if type_of(part) == "refusal" else part)
        if parts is not content or message.get("refusal"):
            editor.note("refusal-as-text")
            return message | {"content": join([parts, message.get("refusal")]), "refusal": ""}
    if not content and content != "" and role is not CALL:
        editor.note("nulls-removed")
        return message | {"content": ""}
    return message


def result_as_text(editor: RequestEditor, result: Json) -> Json:
    editor.note("result-as-text")
    return {"role": "user", "content": tagged("tool_result", result.get("content"))}


def _with_results(editor: RequestEditor, calls: list[Json], turns: list[Turn], known: set[str]) -> list[Turn]:
    """Takes the turns between two of the assistant's, and leaves them one result for each of its calls.

    Many templates show no ids, so results must be in the order of their calls. A call whose id no result has takes
    the next result whose id is not `known` from any call.
    """
    results = [message for role, message in turns if role is RESULT]
    if [each.get("tool_call_id") for each in results] == [each.get("id") for each in calls]:
        return turns
    by_id: defaultdict[str | None, deque[Json]] = defaultdict(deque)
    for result in results:
        call_id = str(result.get("tool_call_id"))
        by_id[call_id if call_id in known else None].append(result)
    paired, used = [], set()
    for call in calls:
        candidates = by_id[str(call.get("id"))] or by_id[None]
        result = candidates.popleft() if candidates else _NO_RESULT
        used.add(id(result))
        paired.append((RESULT, result | {"tool_call_id": call.get("id") or ""}))
    if calls:
        editor.note("results-paired")
    rest = [turn for turn in turns if id(turn[1]) not in used]
    return paired + [
        (USER, result_as_text(editor, each)) if role is RESULT else (role, each) for role, each in rest
    ]


def _as_one(editor: RequestEditor, run: list[Turn]) -> Turn:
    if len(run) == 1:
        return run[0]
    editor.note("answers-merged")
    messages = [message for _, message in run]
    calls = [call for role, message in run if role is CALL for call in message["tool_calls"]]
    more = {
        "reasoning_content": join(each.get("reasoning_content") for each in messages),
        "tool_calls": calls,
    }
    merged = {"role": "assistant", "content": join(each.get("content") for each in messages)}
    return CALL if calls else ASSISTANT, merged | {key: value for key, value in more.items() if value}


def _merged(editor: RequestEditor, run: list[Turn], is_answered: bool) -> list[Turn]:
    """Answers in a row become one turn. If results follow, so do all turns from the first call on."""
    first_call = next((at for at, (role, _) in enumerate(run) if role is CALL and is_answered), len(run))
    merged: list[Turn] = []
    for role, alike in groupby(run[:first_call], itemgetter(0)):
        turns = list(alike)
        merged += [_as_one(editor, turns)] if role is ASSISTANT else turns
    return [*merged, _as_one(editor, run[first_call:])] if run[first_call:] else merged


def _said(editor: RequestEditor) -> list[Turn]:
    """The turns, less those of the assistant's that hold nothing."""
    messages, turns = editor.list_at("messages"), []
    for message in messages:
        role = role_of(message)
        if (role is USER or role is INSTRUCTION) and "content" not in message:
            role = OTHER  # Its text may be under a wrong name, and the engine will say so.
        said = message if role is OTHER else _plain(editor, role, message)
        if role is not ASSISTANT or said.get("reasoning_content") or not _is_blank(said["content"]):
            turns.append((role, said))
            continue
        editor.note("empty-turn-removed")
        if message is messages[-1] and editor.document.get("continue_final_message"):
            # Otherwise the user's turn would be continued.
            editor.remove("continue_final_message", "add_generation_prompt")
    return turns


def mended_turns(editor: RequestEditor) -> list[Turn]:
    runs = [list(run) for _, run in groupby(_said(editor), _is_the_assistants)]
    known: set[str] = set()
    mended = (
        _with_results(editor, [], runs.pop(0), known) if runs and not _is_the_assistants(runs[0][0]) else []
    )
    for spoken, heard in zip_longest(runs[::2], runs[1::2], fillvalue=list[Turn]()):
        if len(spoken) > 1:
            spoken = _merged(editor, spoken, is_answered=any(role is RESULT for role, _ in heard))
        for turn in spoken:
            calls = turn[1]["tool_calls"] if turn[0] is CALL else []
            known.update(str(call.get("id")) for call in calls)
            mended += [turn, *_with_results(editor, calls, heard if turn is spoken[-1] else [], known)]
    return mended
