"""The names under which a model is served, when they come from a file's name."""

import os


def public_names(file_name: str) -> tuple[str, ...]:
    """Gives the name for answers and metrics, then any other to which the model answers.

    Bytes that are not UTF-8 are spelled out, as in `caf\\xe9`. An engine would cut its name at a comma, so
    `a,b` is served as `a_b`, and answers to both.
    """
    text = os.fsencode(file_name).decode(errors="backslashreplace")
    return tuple(dict.fromkeys((text.replace(",", "_"), text)))
