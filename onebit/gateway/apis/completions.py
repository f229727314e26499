"""OpenAI's completions, and llama-server's own routes for them."""

import re

from onebit.gateway.apis import truncation
from onebit.gateway.apis.answers import ChoiceRewriter
from onebit.gateway.apis.base import EngineApi
from onebit.gateway.apis.presets import apply_defaults
from onebit.gateway.apis.request_editor import RequestEditor, map_list, typed
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import Json, dig


class Native(EngineApi):
    last_event = re.compile(rb'"stop": ?true')

    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        apply_defaults(editor, engine.plan)


class _TokenLogprobs(ChoiceRewriter):
    """llama-server gives probabilities as the chat API does. This adds them as the completions API has them."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}

    def change(self, choice: Json) -> bool:
        if not (entries := dig(choice, "logprobs", "content")):
            return False
        index, offsets = choice.get("index", 0), []
        for entry in entries:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(entry["token"])
        choice["logprobs"] |= {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry.get("logprob") for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in reversed(entry.get("top_logprobs", ()))}
                for entry in entries
            ],
            "text_offset": offsets,
        }
        return True


def _fill_in(editor: RequestEditor, layout: str | None) -> None:
    """The engine's own route for this would cut both texts to its batch, and answers in another form."""
    suffix, given = typed(editor.document, "suffix", ""), editor.document.get("prompt") or ""
    if layout is None:
        raise ApiError(
            400, "This model does not support `suffix`. Use one that was trained to fill in the middle."
        )

    def laid_out(prefix: object) -> str:
        if not isinstance(prefix, str):
            raise ApiError(400, "Beside `suffix`, `prompt` must be text and not tokens.")
        return layout.format(prefix=prefix, suffix=suffix)

    editor.set("prompt", map_list(given, laid_out) if isinstance(given, list) else laid_out(given))
    editor.remove("suffix")
    editor.note("suffix-in-prompt")


class Completions(EngineApi):
    path = "/v1/completions"
    last_event = re.compile(rb"^data: \[DONE\]", re.MULTILINE)

    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        apply_defaults(editor, engine.plan)
        if not (editor.repairs and engine.capabilities.is_llama_server):
            return
        VERDICTS["completions"].check(editor)
        if editor.document.get("suffix"):
            _fill_in(editor, engine.capabilities.infill_layout)
        elif editor.may_truncate:
            prompt, room = typed(editor.document, "prompt", ""), truncation.room_for_prompt(editor, engine)
            most = engine.plan.limits.longest_context - 1
            editor.set("prompt", await truncation.cut_text(editor, engine, prompt, most, room, keep_end=True))
        if type(count := editor.document.get("logprobs")) is int:
            editor.set("logprobs", count or 1)  # The engine takes 0 for none at all.
            editor.rewrite_answer(_TokenLogprobs())


NATIVE, COMPLETIONS = Native(), Completions()
