"""OpenAI's embeddings."""

import base64
import math
import struct
from dataclasses import dataclass

from onebit.gateway.apis import truncation
from onebit.gateway.apis.answers import AnswerRewriter, object_from_engine
from onebit.gateway.apis.base import EngineApi
from onebit.gateway.apis.request_editor import RequestEditor, typed
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import dig, dumps

_TOKEN_IDS = (
    "`input` holds token ids, and those of another tokenizer would give wrong vectors. Send text: in LangChain, set "
    "`check_embedding_ctx_length=False`. For this model's own ids, use /embeddings."
)


def unit_length(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]


@dataclass
class _Shortened(AnswerRewriter):
    dimensions: int
    as_base64: bool

    def rewrite_body(self, body: bytes) -> bytes:
        answer = object_from_engine(body)
        for each in answer.get("data", ()):
            if (length := len(each["embedding"])) < self.dimensions:
                raise ApiError(
                    400, f"`dimensions` is {self.dimensions}, and this model's vectors have {length}."
                )
            each["embedding"] = vector = unit_length(each["embedding"][: self.dimensions])
            if self.as_base64:
                each["embedding"] = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return dumps(answer)


class Embeddings(EngineApi):
    path = "/v1/embeddings"

    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        if not editor.repairs:
            return
        document, limits = editor.document, engine.plan.limits
        inputs = editor.list_at("input")
        if any(isinstance(each, int) or isinstance(dig(each, 0), int) for each in inputs):
            raise ApiError(400, _TOKEN_IDS)
        if editor.may_truncate:
            room = min(limits.ubatch_size, limits.longest_context - 1)
            cut = [
                await truncation.cut_text(editor, engine, each, room, room, keep_end=False) for each in inputs
            ]
            editor.set("input", cut)
        if "dimensions" in document:
            if (dimensions := typed(document, "dimensions", 0)) < 1:
                raise ApiError(400, "`dimensions` must be at least 1.")
            editor.rewrite_answer(_Shortened(dimensions, document.get("encoding_format") == "base64"))
            editor.remove("dimensions", "encoding_format")
            editor.note("vectors-shortened")


EMBEDDINGS = Embeddings()
