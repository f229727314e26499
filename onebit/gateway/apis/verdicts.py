"""What becomes of each field of each API. `verdicts.yaml` is the table, and this enforces its refusals."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

import yaml

from onebit.gateway.apis.request_editor import RequestEditor
from onebit.gateway.errors import ApiError
from onebit.wire import Json, dig

SCOPES = ("message", "item", "block", "call", "tool")
"""The objects that come in lists. A name that starts with another word is a field of the request."""
_ASKS_FOR_NOTHING: tuple[Any, ...] = (None, False, "", [])


class Verdict(StrEnum):
    HONOURED = auto()
    ADAPTED = auto()
    LEFT_OUT = auto()
    """Adapted by leaving it out, which the answer's header names."""
    NO_EFFECT = auto()
    REFUSED = auto()


@dataclass(frozen=True)
class Row:
    verdict: Verdict
    names: tuple[str, ...]
    note: str = ""
    """For a refusal, what the client is told to do."""
    unless: tuple[Any, ...] = ()
    """Values that ask for what happens anyway."""


@dataclass(frozen=True)
class _Check:
    name: str
    row: Row
    path: tuple[str, ...]
    type_name: str

    def asked_by_any(self, objects: list[Any]) -> bool:
        """It runs over every message, and few have the field. So the first step of the path is taken in line."""
        values = objects
        if self.path:
            first, deeper = self.path[0], self.path[1:]
            values = [
                dig(each[first], *deeper) for each in objects if isinstance(each, dict) and first in each
            ]
        if self.type_name:
            return self.type_name in [
                each.get("type") or each.get("role") for each in values if isinstance(each, dict)
            ]
        return any(each not in _ASKS_FOR_NOTHING and each not in self.row.unless for each in values)


class Verdicts:
    def __init__(self, entries: list[Json]) -> None:
        self.rows = [
            Row(each, tuple(entry[each].split()), entry.get("note", ""), tuple(entry.get("unless", ())))
            for entry in entries
            for each in Verdict
            if each in entry
        ]
        self.by_name = {name: row for row in self.rows for name in row.names}
        self._checks: dict[str, list[_Check]] = {}
        for name, row in self.by_name.items():
            if row.verdict in (Verdict.REFUSED, Verdict.LEFT_OUT):
                field, _, type_name = name.removesuffix("]").partition("[")
                path = tuple(field.split("."))
                scope, path = (path[0], path[1:]) if path[0] in SCOPES else ("", path)
                self._checks.setdefault(scope, []).append(_Check(name, row, path, type_name))
        self._checked_fields = {check.path[0] for check in self._checks.get("", ())}

    def check(self, editor: RequestEditor) -> None:
        """Refuses, or names as left out, what the table says of the request's own fields."""
        if not self._checked_fields.isdisjoint(editor.document):
            self.check_each(editor, "", [editor.document])

    def check_each(self, editor: RequestEditor, scope: str, objects: list[Any]) -> None:
        for check in self._checks.get(scope, ()) if objects else ():
            if check.asked_by_any(objects):
                if check.row.verdict is Verdict.REFUSED:
                    message = f"onebit cannot honour `{check.name}`. {check.row.note}"
                    raise ApiError(400, message, param=check.name)
                editor.note("option-ignored", check.name.removeprefix("options."))

    def passed_on(self, holder: Json, same_in_chat: Iterable[str] = (), within: str = "") -> Json:
        """The fields that the table does not know, which may be the engine's own, and those named."""
        return {
            key: value
            for key, value in holder.items()
            if value is not None and (within + key not in self.by_name or key in same_in_chat)
        }


VERDICTS = {
    api: Verdicts(entries)
    for api, entries in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()).items()
}
