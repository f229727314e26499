"""The keys and types of a JSON document, without its values, and what one document has lost of another."""

_NAMED_BY_DATA = {"hashes", "drivers", "env", "files", "changes", "options", "settings", "restarts"}
"""Maps whose keys are file names, variables and the like. They are no part of an interface."""
_BY_CHANCE = {"contamination", "notes", "unverified"}
"""Lists that fill only on a busy machine."""
_NULL_BY_CHANCE = {"speedup", "acceptance", "drafted", "accepted", "cpu"}
"""Values that are null when nothing happened to be drafted, or the CPU has no name."""
_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
}


def shape(value, path=""):
    """Maps each path, such as `.models[].name`, to its type. Among a list's items, any type beats null."""
    found, key = {path: _TYPES[type(value)]}, path.rpartition(".")[2]
    parts = []
    if isinstance(value, dict) and key not in _NAMED_BY_DATA:
        parts = [(f"{path}.{name}", item) for name, item in value.items()]
    if isinstance(value, list) and key not in _BY_CHANCE:
        parts = [(f"{path}[]", item) for item in value]
    for inner, item in parts:
        for place, kind in shape(item, inner).items():
            if found.get(place, "null") == "null":
                found[place] = kind
    return found


def lost_keys(released, current):
    """Compares two shapes. What was null may have any type now."""
    lost = []
    for path, kind in released.items():
        now = current.get(path, "missing")
        null_by_chance = now == "null" and path.rpartition(".")[2] in _NULL_BY_CHANCE
        if now == "missing" or (kind not in ("null", now) and not null_by_chance):
            lost.append(f"{path or 'the document'} was {kind}, and is {now}")
    return lost


def lost_values(released, current, path=""):
    """Compares two documents. The current one may have more keys, and longer lists."""
    if isinstance(released, dict) and isinstance(current, dict):
        return [
            loss
            for key, value in released.items()
            for loss in lost_values(value, current.get(key, "missing"), f"{path}.{key}")
        ]
    if isinstance(released, list) and isinstance(current, list):
        return [
            f"{path} lacks {item!r}" for item in released if all(lost_values(item, each) for each in current)
        ]
    return [] if released == current else [f"{path} was {released!r}, and is {current!r}"]
