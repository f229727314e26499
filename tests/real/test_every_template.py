"""On every chat template of the pinned tree, and in each API: no history ends a conversation, or loses a message."""

import random
from dataclasses import replace

import pytest

from tests.support import histories, tiny_models
from tests.support.histories import WRITERS, Turn, markers, markers_of
from tests.support.templated import profile, templated

HISTORIES_A_TEMPLATE = 24
CHAT = next(iter(WRITERS))
ONE_MORE_STEP = [Turn("assistant", calls=(("call_next", "{}"),)), Turn("tool", "Done.", call_id="call_next")]
ORDINARY = [
    Turn("system", "Mark0."),
    Turn("user", "Mark1."),
    Turn("assistant", "Mark2."),
    Turn("user", "Mark3."),
    Turn("assistant", "Mark4.", "Hm.", calls=(("call_0", "{}"), ("call_1", "{}"))),
    Turn("tool", "Mark5.", call_id="call_0"),
    Turn("tool", "Mark6.", call_id="call_1"),
]
# Its template takes the text beside a call for reasoning, and drops both once a final answer has followed.
FORGETS_TEXT_BESIDE_CALLS = "openai-gpt-oss-120b"


class Asker:
    def __init__(self, served, name):
        self._served, self._name = served, name

    def prompt(self, path, turns, tools):
        response, prompt = self._served.post(self._name, path, histories.written(path, turns, tools))
        # What random weights write may not parse as the template's format. The prompt has been made by then.
        assert response.status_code == 200 or "does not match the expected" in response.text, (
            turns,
            response.text,
        )
        return prompt

    def stays_a_prefix(self, path, turns, tools):
        """Whether the prompt up to its last message stays as it is when the conversation goes on."""
        before, after = (self.prompt(path, each, tools) for each in (turns, turns + ONE_MORE_STEP))
        last = max(map(before.rindex, markers(before)), default=0)
        return before[:last] == after[:last]

    def takes_tools(self):
        response, _ = self._served.post(self._name, CHAT, histories.written(CHAT, ORDINARY, tools=True))
        return "does not support tools" not in response.text


def check_template(served, name):
    asker = Asker(served, name)
    takes_tools = asker.takes_tools()
    assert served.http.get(f"/v1/models/{name}").json()["supports_tools"] or not takes_tools
    is_stable = asker.stays_a_prefix(CHAT, ORDINARY, takes_tools)
    for number in range(HISTORIES_A_TEMPLATE):
        chance = random.Random(f"{name} {number}")
        path, tools = list(WRITERS)[number % len(WRITERS)], takes_tools and chance.random() < 0.75
        turns = histories.history(chance)
        found = markers(asker.prompt(path, turns, tools))
        kept = [replace(each, text="") if each.calls else each for each in turns]
        assert set(markers_of(kept if name == FORGETS_TEXT_BESIDE_CALLS else turns)) <= set(found), (
            path,
            turns,
        )
        # Within a turn that calls tools, the template has its own order.
        in_order = markers_of(each for each in turns if not each.calls)
        assert [each for each in dict.fromkeys(found) if each in in_order] == in_order, (path, turns)
        if (
            is_stable and turns[-1].role != "assistant"
        ):  # Otherwise the model is to go on with that very turn.
            assert asker.stays_a_prefix(path, turns, tools), (path, turns)
    return is_stable


@pytest.mark.timeout(900)
def test_every_history_is_answered_from_a_prompt_with_all_of_it_in_order_that_stays_as_it_grows(engine):
    names = sorted(file.stem for file in tiny_models.template_file("any").parent.glob("*.jinja"))
    stable, unloadable = {}, []
    with templated(engine, {name: profile(name) for name in names}) as served:
        for name in names:
            if served.http.post("/onebit/load", json={"model": name}).is_error:
                unloadable.append(name)
                continue
            stable[name] = check_template(served, name)
            served.http.post("/onebit/unload", json={"model": name}).raise_for_status()
    unstable = [name for name in stable if not stable[name]]
    print(f"{len(names)} templates. These rewrite an ordinary conversation as it grows: {unstable}")
    assert all(name.endswith("-tts") for name in unloadable)
    assert len(unstable) < len(names) / 10
