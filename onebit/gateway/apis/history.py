"""Mending what stops, compaction and retries leave in a conversation, whatever the model's template.

What is done to a turn depends only on the turns up to the assistant's next. So a conversation that grows is mended as
it was before, and keeps its place in the prompt cache.
"""

from collections import deque
from typing import Any

from onebit.gateway.apis.messages import ASSISTANT, CALL, OTHER, RESULT, USER, Role, join, role_of, tagged
from onebit.gateway.apis.request_editor import Json, RequestEditor, map_list, type_of

Turn = tuple[Role, Any]

_NO_RESULT = "[no result: the call was stopped, or its result was removed]"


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


def _with_results(editor: RequestEditor, calls: list[Json], turns: list[Turn]) -> list[Turn]:
    """Takes the turns between two of the assistant's, and leaves them one result for each of its calls.

    Many templates show no ids, so results must be in the order of their calls. A call whose id no result has takes
    the next result whose id no call has.
    """
    results = [message for role, message in turns if role is RESULT]
    if [each.get("tool_call_id") for each in results] == [each.get("id") for each in calls]:
        return turns
    by_id: dict[str, deque[Json]] = {str(call.get("id")): deque() for call in calls}
    strays: deque[Json] = deque()
    for result in results:
        by_id.get(str(result.get("tool_call_id")), strays).append(result)
    paired, used = [], set()
    for call in calls:
        candidates = by_id[str(call.get("id"))] or strays
        result = candidates.popleft() if candidates else {"role": "tool", "content": _NO_RESULT}
        used.add(id(result))
        paired.append((RESULT, result | {"tool_call_id": call.get("id") or ""}))
    if calls:
        editor.note("results-paired")
    rest = [turn for turn in turns if id(turn[1]) not in used]
    return paired + [
        (USER, result_as_text(editor, each)) if role is RESULT else (role, each) for role, each in rest
    ]


def _merged_answers(messages: list[Json]) -> Json:
    thinking = join(each.get("reasoning_content") for each in messages)
    merged = messages[-1] | {"content": join(each.get("content") for each in messages)}
    return merged | {"reasoning_content": thinking} if thinking else merged


def _said(editor: RequestEditor) -> list[Turn]:
    """The turns, less those of the assistant's that hold nothing, and with its answers in a row as one."""
    turns: list[Turn] = []
    answers: list[Json] = []
    message: Any
    for message in (*editor.list_at("messages"), None):
        role = role_of(message)
        if role is not OTHER:
            message = _plain(editor, role, message)
        if role is ASSISTANT:
            if message.get("reasoning_content") or not _is_blank(message.get("content")):
                answers.append(message)
            else:
                editor.note("empty-turn-removed")
            continue
        if len(answers) > 1:
            editor.note("answers-merged")
        if answers:
            turns.append((ASSISTANT, _merged_answers(answers) if len(answers) > 1 else answers[0]))
            answers = []
        turns.append((role, message))
    return turns[:-1]


def mended_turns(editor: RequestEditor) -> list[Turn]:
    mended: list[Turn] = []
    calls: list[Json] = []
    between: list[Turn] = []
    for turn in _said(editor):
        if turn[0] is ASSISTANT or turn[0] is CALL:
            mended += _with_results(editor, calls, between)
            mended.append(turn)
            calls, between = turn[1]["tool_calls"] if turn[0] is CALL else [], []
        else:
            between.append(turn)
    return mended + _with_results(editor, calls, between)
