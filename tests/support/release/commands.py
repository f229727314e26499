"""The commands, options and settings of whichever onebit is imported. As a script, prints them."""

import json

from onebit.cli.main import COMMANDS, load_command
from onebit.config.schema import json_schema


def _described(name, command):
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            yield from _described(f"{name} {word}", inner)
        if not command.invoke_without_command:
            return
    options, arguments = {}, []
    for each in command.params:
        if each.param_type_name == "argument":
            arguments.append("many" if each.nargs == -1 else "one")
        elif not each.hidden:
            takes = "nothing" if each.is_flag else "many" if each.multiple else "one"
            options |= dict.fromkeys([*each.opts, *each.secondary_opts], takes)
    required = sum(each.required for each in command.params)
    yield name, {"arguments": arguments, "required": required, "options": options}


def commands(names=COMMANDS):
    return dict(pair for name in names for pair in _described(name, load_command(name)))


def _choices(schema):
    return [*schema.get("enum", ()), *(word for each in schema.get("anyOf", ()) for word in _choices(each))]


def settings():
    """Each key of a profile or of config.yaml, with the words that it takes if it is a choice."""
    return {key: _choices(schema) for key, schema in json_schema()["properties"].items()}


if __name__ == "__main__":
    print(json.dumps({"commands": commands(), "settings": settings()}))
