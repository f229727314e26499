"""Write the manual's generated pages and profiles/schema.json from the code; with --check, fail if they are stale."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onebit.cli.main import COMMANDS, load_command
from onebit.cli.options import PANELS
from onebit.config.devices import Rule, device_profile
from onebit.config.files import write_atomic
from onebit.config.schema import DEVICES, OPTIONS, json_schema
from onebit.gateway.apis.verdicts import VERDICTS, Row, Verdict

ROOT = Path(__file__).parent.parent
GENERATED = "<!-- Written by `make docs`. Edit the source, not this page. -->"


def cell(text: object) -> str:
    return " ".join(str(text or "").split()).replace("|", "\\|")


def table(headings: tuple[str, ...], rows: list[tuple[object, ...]]) -> Iterator[str]:
    if rows:
        yield from (
            "| " + " | ".join(map(cell, row)) + " |" for row in (headings, ("---",) * len(headings), *rows)
        )
        yield ""


def option_row(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        name = parameter.metavar if parameter.required else f"[{parameter.metavar}]"
        return f"`{name}{'' if parameter.nargs == 1 else '...'}`", parameter.help
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    default = parameter.default
    shown = (
        f" Default: {default}."
        if default and not parameter.is_flag and "efault" not in parameter.help
        else ""
    )
    return f"`{', '.join([*parameter.opts, *parameter.secondary_opts])}{value}`", f"{parameter.help}{shown}"


def panel(parameter: Any) -> str | None:
    """The group of a setting, even of one that --help lists among the common options."""
    is_setting = parameter.name in OPTIONS and getattr(parameter, "rich_help_panel", None)
    return PANELS.get(OPTIONS[parameter.name].scope) if is_setting else None


def command_section(name: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for subname, subcommand in command.commands.items():
            if not subcommand.hidden:
                yield from command_section(f"{name} {subname}", subcommand)
        return
    visible = [each for each in command.params if not each.hidden and each.name != "help"]
    shared = [] if not any(each.name == "model_argument" for each in visible) else [*PANELS.values()]
    links = [f"[{p.lower()}](#{p.lower().replace(' ', '-')})" for p in shared if p in map(panel, visible)]
    yield from (
        f"## onebit {name}",
        "",
        cell(command.help) + (f" Takes the {' and the '.join(links)}." if links else ""),
        "",
    )
    yield from table(
        ("Option", "Meaning"), [option_row(each) for each in visible if panel(each) not in shared]
    )


def cli_page() -> Iterator[str]:
    yield from ("# Command reference", "", GENERATED, "")
    for name in COMMANDS:
        yield from command_section(name, load_command(name))
    for title in PANELS.values():
        yield from (f"## {title}", "", "In a file, the key is the long name with underscores.", "")
        yield from table(
            ("Option", "Meaning"), [option_row(p) for p in load_command("serve").params if panel(p) == title]
        )
    yield from ("## Keys for files only", "")
    yield from table(
        ("Key", "Meaning"), [(f"`{key}`", o.help) for key, o in OPTIONS.items() if o.scope == "file"]
    )


CONDITIONS = {
    "mode": "a model for {}",
    "several_slots": "several slots",
    "slots_over": "over {} slots",
    "delta_net": "gated delta-net layers",
    "mla": "an MLA model",
    "flash_attn": "flash attention {}",
    "architecture": "the architecture {}",
    "weight_types": "{} weights",
    "speculation": "speculation by {}",
    "gfx": "a {} GPU",
    "gfx_not": "a GPU other than {}",
    "kv_type_not": "a KV type other than {}",
    "context_over": "over {} tokens of context",
    "ubatch_over": "a micro-batch over {}",
    "draft_max_over": "over {} drafted tokens",
    "unfit_gfx_override": "an override that does not suit the GPU",
    "variable_set": "`{}` is set",
}


def condition_in_words(key: str, value: object) -> str:
    words = CONDITIONS[key].format(" or ".join(value) if isinstance(value, tuple) else value)
    return f"not {words}" if value is False else words


def rule_row(rule: Rule) -> tuple[object, ...]:
    when = rule.when.model_dump(exclude_none=True)
    conditions = [condition_in_words(key, value) for key, value in when.items()]
    actions = [
        rule.verdict,
        rule.check_long_prompt and "check a long prompt before serving",
        rule.drop_exported and f"drop an exported `{rule.drop_exported}`",
        rule.args and f"set `{' '.join(rule.args)}`",
        *(f"add `{item}` to `{name}`" for name, item in rule.merge_env.items()),
        *(f"unset `{name}`" if v is None else f"set `{name}={v}`" for name, v in rule.env.items()),
        rule.max_auto_context and f"choose at most {rule.max_auto_context} tokens of context",
        not rule.repeatable and "`verify` skips `draft-greedy`",
    ]
    return (
        f"`{rule.id}`",
        " or ".join(f"pin {pin}" for pin in rule.pins)
        or rule.family
        or " but ".join(["any", *(f"pin {pin}" for pin in rule.except_pins)]),
        "; ".join(conditions) or "always",
        "; ".join(filter(None, actions)),
        rule.why,
    )


def rules_page() -> Iterator[str]:
    yield from (
        "# Rules",
        "",
        GENERATED,
        "",
        "[Devices](devices.md) says how rules apply. They live in `profiles/devices/`.",
        "",
    )
    common = device_profile("cpu").rules
    groups = {f"On {d}": [r for r in device_profile(d).rules if r not in common] for d in DEVICES}
    for title, rules in (groups | {"On every device": list(common)}).items():
        if rules:
            yield from (f"## {title}", "")
            yield from table(
                ("Id", "Pin or family", "When", "Then", "Why"), [rule_row(rule) for rule in rules]
            )


API_TITLES = {
    "chat": "Chat: `/v1/chat/completions`",
    "completions": "Completions: `/v1/completions`",
    "embeddings": "Embeddings: `/v1/embeddings`",
    "responses": "Responses: `/v1/responses`",
    "messages": "Messages: `/v1/messages`",
    "ollama": "Ollama: `/api/chat`, `/api/generate`, `/api/embed`, `/api/embeddings`",
}
VERDICT_MEANINGS = {
    Verdict.HONOURED: "The engine does what it asks. Tests show each of these on the real engine.",
    Verdict.ADAPTED: "onebit does it, or puts it another way. See [Adaptations](adaptations.md).",
    Verdict.LEFT_OUT: "Adapted by leaving it out. `X-Onebit-Adapted` then says `option-ignored=NAME`.",
    Verdict.NO_EFFECT: "It cannot change the answer.",
    Verdict.REFUSED: "A 400 that says what to do. Null, false, 0, an empty text and an empty list are not refused.",
}


def verdict_row(row: Row) -> tuple[object, ...]:
    harmless = ", ".join(f"`{json.dumps(each)}`" for each in row.unless)
    unless = harmless and f" These pass: {harmless}."
    return ", ".join(f"`{name}`" for name in row.names), row.verdict.replace("_", " "), row.note + unless


def fields_page() -> Iterator[str]:
    yield from ("# What becomes of each field", "", GENERATED, "")
    yield "Every field that the official SDKs know has one verdict. Any other goes on to the engine, which has many"
    yield "of its own, such as `min_p` and `grammar`."
    yield "This page is about llama-server. [Other engines](other-engines.md#what-differs-from-llama-server) differ."
    yield ""
    meanings = [(verdict.replace("_", " "), meaning) for verdict, meaning in VERDICT_MEANINGS.items()]
    yield from table(("Verdict", "Meaning"), [*meanings])
    yield "`message`, `item`, `block`, `call` and `tool` stand for each one in a request's lists, and `block[text]`"
    yield "for one type of them. A verdict covers all that lies within a field, unless that has its own."
    yield ""
    for api, verdicts in VERDICTS.items():
        yield from (f"## {API_TITLES[api]}", "")
        rows = sorted(verdicts.rows, key=lambda row: list(Verdict).index(row.verdict))
        yield from table(("Fields", "Verdict", "Note"), list(map(verdict_row, rows)))


def main() -> None:
    pages = {
        "docs/cli.md": "\n".join(cli_page()),
        "docs/rules.md": "\n".join(rules_page()),
        "docs/fields.md": "\n".join(fields_page()),
        "profiles/schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }
    stale = [
        name
        for name, text in pages.items()
        if not (ROOT / name).exists() or (ROOT / name).read_text() != text
    ]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make docs`.")
    for name in stale:
        write_atomic(ROOT / name, pages[name])


if __name__ == "__main__":
    main()
