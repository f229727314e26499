"""On every chat template of the pinned tree, and in each API: the model reads it all, or the client is told."""

import pytest

from tests.support import tiny_models
from tests.support.conversations import WRITERS
from tests.support.templated import profile, templated

CONVERSATIONS = {
    "late instructions": "system developer user system assistant developer user user",
    "ending in a result": "system developer user call result",
    "instructions among tools": "system user call result system call developer result user system",
}


def marked(roles):
    return [(role, f"Mark{role.title()}{at}.") for at, role in enumerate(roles.split())]


def check(served, name, path, roles):
    """Gives the reason for a refusal, or None, and what was lost without a word."""
    turns, tools = marked(roles), "call" in roles
    response, prompt = served.post(name, path, WRITERS[path](turns, tools))
    # What random weights write may not parse as the template's format. The prompt has been made by then.
    if response.status_code == 400 or prompt is None:
        assert response.status_code == 400, (name, path, response.text)
        return response.json()["error"]["message"], []
    told = response.headers.get("X-Onebit-Adapted", "")
    wanted = [text for role, text in turns if role != "call" or "tool-calls-dropped" not in told]
    wanted += ["MarkTool"] if tools and "tools-dropped" not in told else []
    return None, [text for text in wanted if text not in prompt]


@pytest.mark.timeout(900)
def test_each_message_is_in_the_prompt_or_the_answer_is_a_400_that_says_why(engine):
    names = sorted(file.stem for file in tiny_models.template_file("any").parent.glob("*.jinja"))
    lost, refused, unloadable = {}, {}, []
    with templated(engine, {name: profile(name) for name in names}) as served:
        for name in names:
            if served.http.post("/onebit/load", json={"model": name}).is_error:
                unloadable.append(name)
                continue
            for path in WRITERS:
                for shape, roles in CONVERSATIONS.items():
                    reason, missing = check(served, name, path, roles)
                    if reason is not None:
                        refused[name, path, shape] = reason
                    if missing:
                        lost[name, path, shape] = missing
            served.http.post("/onebit/unload", json={"model": name}).raise_for_status()
    for case, outcome in (refused | lost).items():
        print(*case, outcome, sep=" | ")
    print(f"{len(names)} templates, {len(refused)} requests refused; the engine does not load {unloadable}")
    assert len(unloadable) < len(names) / 10
    assert not lost
    assert all(refused.values())
    assert len({name for name, _, _ in refused}) < len(names) / 4
