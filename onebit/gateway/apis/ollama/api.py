"""How Ollama's API reaches the engine, and how it frames errors, streams and keep-alives."""

from onebit.gateway.apis.base import Api, EngineApi
from onebit.gateway.apis.chat import CHAT
from onebit.gateway.apis.completions import COMPLETIONS
from onebit.gateway.apis.embeddings import EMBEDDINGS
from onebit.gateway.apis.ollama import requests
from onebit.gateway.apis.ollama.answers import Generation, Lines, Vectors
from onebit.gateway.apis.request_editor import RequestEditor, typed
from onebit.gateway.apis.verdicts import VERDICTS
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.plan.values import Plan
from onebit.wire import Json, dumps


class Ollama(Api):
    """Its clients parse every line of a stream as JSON, so there can be no comment and no blank line."""

    model_keys = ("model", "name")
    stream_type = "application/x-ndjson"

    def streams(self, document: Json) -> bool:
        return False

    def comment(self, text: str) -> bytes:
        return b""

    def error_status(self, error: ApiError) -> int:
        return 503 if error.status == 429 else error.status

    def error_document(self, error: ApiError) -> Json:
        return {"error": f"{error.message} {error.fields.get('hint') or ''}".strip()}

    def error_event(self, error: ApiError) -> bytes:
        return dumps(self.error_document(error)) + b"\n"


class Generate(Ollama):
    def __init__(self, is_chat: bool) -> None:
        self._is_chat, self.conversation_key = is_chat, "messages" if is_chat else None

    def lines(self, document: Json) -> Lines:
        return Lines(requests.asked_name(document), self._is_chat)

    def streams(self, document: Json) -> bool:
        return document.get("stream") is not False

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> EngineApi:
        VERDICTS["ollama"].check(editor)
        sent = editor.document
        fields = requests.chat(sent) if self._is_chat else requests.generate(sent)
        editor.document = requests.common(sent, plan.limits.longest_context) | fields
        editor.may_truncate = typed(sent, "truncate", False)
        turns = (
            requests.turns_to_remember(sent, fields) if "messages" in fields and not self._is_chat else None
        )
        editor.rewrite_answer(Generation(self.lines(sent), record, requests.top_logprobs(sent), turns))
        return CHAT if "messages" in fields else COMPLETIONS

    def keep_alive(self, document: Json) -> bytes:
        return dumps(self.lines(document).make()) + b"\n"


class Embed(Ollama):
    def __init__(self, is_old_form: bool) -> None:
        self.is_old_form = is_old_form

    def texts(self, document: Json) -> list[str]:
        given = (typed(document, "prompt", "") if self.is_old_form else document.get("input")) or []
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise ApiError(400, "`input` must be a string or a list of strings.")
        return texts

    def translate(self, editor: RequestEditor, record: Record, plan: Plan) -> EngineApi:
        VERDICTS["ollama"].check(editor)
        sent, name = editor.document, requests.asked_name(editor.document)
        if (dimensions := typed(sent, "dimensions", 0)) < 0:
            raise ApiError(400, "`dimensions` must not be negative.")
        editor.document = VERDICTS["ollama"].passed_on(sent) | {"model": name, "input": self.texts(sent)}
        editor.may_truncate = typed(sent, "truncate", not self.is_old_form)
        editor.rewrite_answer(Vectors(None if self.is_old_form else name, dimensions, record))
        return EMBEDDINGS


OLLAMA = Ollama()
OLLAMA_CHAT, OLLAMA_GENERATE = Generate(is_chat=True), Generate(is_chat=False)
OLLAMA_EMBED, OLLAMA_OLD_EMBED = Embed(is_old_form=False), Embed(is_old_form=True)
