"""The `spec` setting: a kind of draft, a kind of n-gram lookup, or one of each."""

from onebit.config import types

DRAFT_KINDS = ("auto", "draft", "mtp", "dflash", "dflash2", "dspark", "lilicorr", "eagle")
NGRAM_KINDS = ("ngram", "ngram-mod")
_PAIRS = [(draft, ngram) for draft in DRAFT_KINDS for ngram in NGRAM_KINDS]
_SINGLE = types.choice(
    "auto", "none", *NGRAM_KINDS, *DRAFT_KINDS[1:], off="none", eagle3="eagle", **{"ngram-simple": "ngram"}
)


def _read(raw: types.Raw, base: str) -> str:
    """Gives one word, or `DRAFT,NGRAM`."""
    words = types.several(_SINGLE).read(raw, base)
    if len(words) == 1:
        return str(words[0])
    for pair in _PAIRS:
        if set(pair) == set(words):
            return ",".join(pair)
    raise ValueError("one kind, or a kind of draft and a kind of n-gram, such as mtp,ngram-mod")


SPEC = types.ValueType(
    _SINGLE.metavar,
    _read,
    {
        "anyOf": [
            _SINGLE.schema,
            {"type": "string", "pattern": ","},
            {"type": "array", "items": _SINGLE.schema},
        ]
    },
    choices=_SINGLE.choices,
)


def ignores_draft(spec: str) -> bool:
    """Whether a draft file is left unused. `ngram-mod` runs beside one, and `ngram` in its place."""
    return spec in ("none", "ngram")
