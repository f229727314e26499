"""Seeded histories such as stops, compaction and retries leave, written in each of the four APIs.

A history is a list of turns. Every text in it starts with a marker of its own, such as `Mark7.`.
"""

import json
import re
from dataclasses import dataclass
from itertools import count

from tests.support.conversations import TOOL

HALF_AN_EMOJI = "\ud83d"


@dataclass(frozen=True)
class Turn:
    role: str
    text: str = ""
    thought: str = ""
    calls: tuple = ()
    """The id and the arguments of each."""
    call_id: str = ""


def markers(text):
    return re.findall(r"Mark\d+\.", text)


def history(chance, steps=7):
    """`chance` is a random.Random."""
    numbers, ids = count(), count()

    def text(may_be_empty=True):
        if may_be_empty and chance.random() < 0.2:
            return chance.choice(["", "", " \n"])
        return f"Mark{next(numbers)}." + chance.choice(
            ["", "", " Two\nlines.", f" Cut {HALF_AN_EMOJI}", ' "é']
        )

    def arguments():
        whole = json.dumps({"path": f"Mark{next(numbers)}."})
        return chance.choice([whole, whole, whole, whole[:-2], ""])

    def calling():
        said = text() if chance.random() < 0.4 else ""
        calls = tuple((f"call_{next(ids)}", arguments()) for _ in range(chance.choice([1, 1, 2, 3])))
        answered = [call_id for call_id, _ in calls if chance.random() < 0.8]
        results = [Turn("tool", text(), call_id=each) for each in answered]
        return [Turn("assistant", said, chance.choice(["", "Hm."]), calls), *results]

    kinds = [
        lambda: [Turn("user", text())],
        lambda: [Turn("user", text())],
        lambda: [Turn("assistant", text(), chance.choice(["", "", "Hm."]))],
        lambda: [Turn("system", text(may_be_empty=False))],
        calling,
        calling,
    ]
    opening = [Turn("system", text(may_be_empty=False)) for _ in range(chance.choice([0, 1, 1, 2]))]
    turns = [turn for _ in range(chance.randint(2, steps)) for turn in chance.choice(kinds)()]
    if chance.random() < 0.3:  # Compaction took the start, at any turn.
        turns = turns[chance.randrange(len(turns)) :]
    return opening + turns


def _chat_message(turn):
    message = {"role": turn.role, "content": turn.text}
    if turn.thought:
        message["reasoning_content"] = turn.thought
    if turn.calls:
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": {"name": TOOL["name"], "arguments": arguments}}
            for call_id, arguments in turn.calls
        ]
    return message | ({"tool_call_id": turn.call_id} if turn.call_id else {})


def chat(turns):
    return {"messages": list(map(_chat_message, turns)), "max_tokens": 1}


def _as_object(arguments):
    return {"path": found[0]} if (found := markers(arguments)) else {}


def messages(turns):
    items = []
    for turn in turns:
        blocks = [{"type": "thinking", "thinking": turn.thought, "signature": ""}] if turn.thought else []
        blocks += [{"type": "text", "text": turn.text}] if turn.text else []
        blocks += [
            {"type": "tool_use", "id": call_id, "name": TOOL["name"], "input": _as_object(arguments)}
            for call_id, arguments in turn.calls
        ]
        if turn.role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": turn.call_id, "content": blocks}]
        role = "user" if turn.role == "tool" else turn.role
        if (
            role == "user"
            and items
            and items[-1]["content"]
            and items[-1]["content"][-1]["type"] == "tool_result"
        ):
            items[-1]["content"] += blocks
        else:
            items.append({"role": role, "content": blocks})
    return {"messages": items, "max_tokens": 1}


def responses(turns):
    items = []
    for turn in turns:
        if turn.thought:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": turn.thought}]})
        if turn.role == "tool":
            items.append({"type": "function_call_output", "call_id": turn.call_id, "output": turn.text})
        elif turn.text or not turn.calls:
            items.append({"role": turn.role.replace("system", "developer"), "content": turn.text})
        items += [
            {"type": "function_call", "call_id": call_id, "name": TOOL["name"], "arguments": arguments}
            for call_id, arguments in turn.calls
        ]
    return {"input": items, "max_output_tokens": 1}


def ollama(turns):
    def message(turn):
        calls = [
            {"function": {"name": TOOL["name"], "arguments": _as_object(each)}} for _, each in turn.calls
        ]
        return {"role": turn.role, "content": turn.text, "thinking": turn.thought, "tool_calls": calls}

    return {"messages": list(map(message, turns)), "options": {"num_predict": 1}, "stream": False}


WRITERS = {
    "/v1/chat/completions": chat,
    "/v1/messages": messages,
    "/v1/responses": responses,
    "/api/chat": ollama,
}
_TOOLS = {
    "/v1/messages": {"name": TOOL["name"], "description": "Opens it.", "input_schema": TOOL["parameters"]},
    "/v1/responses": {"type": "function", **TOOL},
}


def written(path, turns, tools):
    offered = {"tools": [_TOOLS.get(path, {"type": "function", "function": TOOL})]} if tools else {}
    return WRITERS[path](turns) | offered


def markers_of(turns):
    return [each for turn in turns for each in markers(turn.text + str(turn.calls))]
