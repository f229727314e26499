"""One conversation, written in each of the three APIs.

A conversation is a list of (role, text). The roles are system, developer, user, assistant, call and result.
The nth result answers the nth call.
"""

import json
from itertools import count

TOOL = {
    "name": "open_file",
    "description": "MarkTool",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "The file."}},
        "required": ["path"],
    },
}


def _numbered(turns):
    counters = {"call": count(), "result": count()}
    return [
        (role, text, f"call{next(counters[role]):05}" if role in counters else None) for role, text in turns
    ]


def chat(turns, tools=True):
    messages = []
    for role, text, call_id in _numbered(turns):
        if role == "call":
            function = {"name": TOOL["name"], "arguments": json.dumps({"path": text})}
            call = {"id": call_id, "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        elif role == "result":
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        else:
            messages.append({"role": role, "content": text})
    offered = {"tools": [{"type": "function", "function": TOOL}]} if tools else {}
    return {"messages": messages, "max_tokens": 1, **offered}


def messages(turns, tools=True):
    """As Claude Code writes it: what the user says after a result is in the result's message."""
    body, items, before = {"max_tokens": 1}, [], None
    for role, text, call_id in _numbered(turns):
        block = {"type": "text", "text": text}
        if role == "system" and before is None:
            body["system"] = [block]
        elif role == "call":
            use = {"type": "tool_use", "id": call_id, "name": TOOL["name"], "input": {"path": text}}
            items.append({"role": "assistant", "content": [use]})
        elif role == "result":
            result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
            items.append({"role": "user", "content": [result]})
        elif role == "user" and before == "result":
            items[-1]["content"].append(block)
        else:
            items.append({"role": "system" if role == "developer" else role, "content": [block]})
        before = role
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": TOOL["parameters"]}
    return body | {"messages": items} | ({"tools": [tool]} if tools else {})


def responses(turns, tools=True):
    body, items = {"max_output_tokens": 1}, []
    for at, (role, text, call_id) in enumerate(_numbered(turns)):
        if role == "system" and at == 0:
            body["instructions"] = text
        elif role == "call":
            arguments = json.dumps({"path": text})
            items.append(
                {"type": "function_call", "call_id": call_id, "name": TOOL["name"], "arguments": arguments}
            )
        elif role == "result":
            items.append({"type": "function_call_output", "call_id": call_id, "output": text})
        else:
            part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
            items.append({"type": "message", "role": role, "content": [part]})
    return body | {"input": items} | ({"tools": [{"type": "function", **TOOL}]} if tools else {})


WRITERS = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}
