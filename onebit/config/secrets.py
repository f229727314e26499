"""Finding secrets in commands, variables and URLs so that they are never shown."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

VARIABLE = "ONEBIT_API_KEY"
CREDENTIAL = "onebit-api-key"
"""The name under which a unit passes its key file with LoadCredential=."""

_SECRET_VARIABLE = r"(?:\w*_)?(?:keys?|apikey|token|secret)(?:_\w*)?|\w*passw(?:or)?d\w*"
_LAST_WORD = r"(?:token|key|api[-_]?keys?|secret|passwd|password)[-_]?\d*"
_SECRET_FLAG = rf"--(?:[\w-]*[-_])?{_LAST_WORD}|-hft|--connect-code"
# In a command, a name in small letters may be a tensor's, such as per_layer_token_embd.
_SECRET_ASSIGNMENT = rf"(?=(?-i:[A-Z0-9_]+)\b)(?:{_SECRET_VARIABLE})|(?:\w*_)?{_LAST_WORD}"
# In each, the second group is the secret: in an address, with or without a scheme; in a header or JSON; in a command.
_WITHIN_TEXT = (
    r"(://)([^\s/@]*:\S*|[^\s/]+)(?=@)",
    r"((?:^|[\s=]))([^\s/:=@]+:(?!//)[^\s@]+)(?=@(?!sha256:))",
    r"(\bbearer |\bauthorization: *basic )([^\s'\"]+)",
    rf"((?<![\w-])(?:[\w-]*[-_])?{_LAST_WORD}(?:\": *\"|: +))([^\s'\"]+)",
    rf"((?<![\w.-])(?:(?:{_SECRET_FLAG})(?: +|=)|(?:-e)?(?:{_SECRET_ASSIGNMENT})=))('[^']*'|\"[^\"]*\"|[^\s&'\"]+)",
)
_ANY_FLAG = re.compile(r"--.*|-[A-Za-z]{1,5}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_HIDDEN = "***"


def holds_a_secret(variable: str) -> bool:
    """Whether an environment variable's whole value is a secret."""
    return bool(re.fullmatch(_SECRET_VARIABLE, variable, re.IGNORECASE))


def names_a_key(name: str) -> bool:
    """For a flag, a macro or a script's variable. Only the last word counts, since `key_cache_type` is no secret."""
    return bool(re.search(rf"(?:^|[-_]){_LAST_WORD}$", name, re.IGNORECASE))


def _with_secrets_replaced(words: Iterable[str], replacement: Callable[[str], str]) -> Iterator[str]:
    after_key_flag = False
    for word in words:
        name, equals, value = word.partition("=")
        is_key_flag = bool(re.fullmatch(_SECRET_FLAG, name, re.IGNORECASE))
        if after_key_flag and not _ANY_FLAG.fullmatch(name):  # Some servers take several keys after one flag.
            yield replacement(word)
            continue
        after_key_flag = is_key_flag and not equals
        if value and (is_key_flag or re.fullmatch(_SECRET_ASSIGNMENT, name, re.IGNORECASE)):
            yield f"{name}={replacement(value)}"
            continue
        for pattern in _WITHIN_TEXT:
            word = re.sub(pattern, lambda found: found[1] + replacement(found[2]), word, flags=re.IGNORECASE)
        yield word


def hide_secrets(words: Iterable[str]) -> list[str]:
    """For the words of a command, where a variable is NAME=VALUE."""
    return list(_with_secrets_replaced(words, lambda _: _HIDDEN))


def hide_secret(name: str, value: str | None) -> str | None:
    """For the value of one variable or flag."""
    if value and holds_a_secret(name):
        return _HIDDEN
    return value and hide_secrets([f"{name}={value}"])[0].removeprefix(f"{name}=")


def secrets_in(words: Iterable[str], env: Mapping[str, str | None]) -> list[str]:
    found = [value for name, value in env.items() if value and holds_a_secret(name)]

    def note(secret: str) -> str:
        found.extend([secret.strip("'\""), *re.split("[:,]", secret)[1:], secret.partition(",")[0]])
        return _HIDDEN

    list(_with_secrets_replaced([*(f"{name}={value or ''}" for name, value in env.items()), *words], note))
    return found


def hide_known(text: str, secrets: Iterable[str]) -> str:
    """For a program's output. A very short value is left, since it would blot out ordinary words and numbers."""
    for secret in secrets:
        text = text.replace(secret, _HIDDEN) if len(secret) > 5 else text
    return text


def without_credentials(text: str) -> str:
    """Removes `user:password@` from each URL. What is left is still the address, so it can be stored."""
    return _URL_CREDENTIALS.sub("", text)
