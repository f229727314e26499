"""`onebit profile`, `onebit config`, and the frame of the command line."""

import re

import jsonschema
import pytest
import yaml

from onebit import __version__
from onebit.config import profiles
from onebit.config.schema import OPTIONS, json_schema, option_name
from tests.support.cli import onebit, onebit_json
from tests.support.planning import plan


def test_a_saved_profile_plans_the_same_from_any_folder(tiny):
    options = ["--device", "cpu", "-c", "4k", "--no-self-check", "--env", "A=off", "--cache-ram", "1G"]
    options += ["--alias", "no", "--", "--chat-template-kwargs", '{"a": "it\'s 5% $x"}']
    onebit("profile", "save", "mine", tiny.name, *options, cwd=tiny.parent)
    saved, typed = plan("--profile", "mine"), plan(tiny, *options)
    assert (saved["argv"], saved["env"]) == (typed["argv"], typed["env"])
    assert "--force" in onebit("profile", "save", "mine", "-np", "2", code=2).stderr
    assert "cannot be the name" in onebit("profile", "save", "../x", code=2).stderr
    onebit("profile", "save", "child", "--profile", "mine", "-np", "2")
    assert {"key": "ctx_size", "value": 4096, "source": "profile mine"} in onebit_json(
        "profile", "show", "child"
    )["settings"]
    assert "extended by child" in onebit("profile", "remove", "mine", code=2).stderr
    onebit("profile", "remove", "child")
    assert [each["name"] for each in onebit_json("profile", "list")["profiles"] if not each["shipped"]] == [
        "mine"
    ]
    jsonschema.validate(yaml.safe_load(profiles.find("mine").read_text()), json_schema())


def test_config_set_keeps_comments_and_other_lines(home):
    (home / "config.yaml").write_text(
        "# mine\nmodel_dirs:\n  - /a\n  - /b\n# the port\nport: 9000  # why\nctx_size: 1k"
    )
    onebit("config", "set", "model-dirs", "/c")
    onebit("config", "set", "ctx_per_slot", "2k")
    onebit("config", "set", "cache_ram", "-1")
    onebit("config", "set", "port", "many", code=2)
    expected = "# mine\nmodel_dirs:\n- /c\n# the port\nport: 9000  # why\nctx_per_slot: 2048\ncache_ram: -1\n"
    assert (home / "config.yaml").read_text() == expected
    onebit("config", "unset", "port")
    assert onebit("config", "get", "port").stdout == "8000\n"


def test_config_set_refuses_a_layout_that_it_would_damage(home):
    (home / "config.yaml").write_text("{port: 9000, threads: 2}\n")
    onebit("config", "set", "port", "1", code=2)
    assert (home / "config.yaml").read_text() == "{port: 9000, threads: 2}\n"


def test_the_help_of_serve_starts_with_ten_common_options_and_lists_every_option_once():
    panels = onebit("serve", "--help", env={"COLUMNS": "200"}).stdout.split("╭─ ")[2:]
    options = {each.split(" ─")[0]: re.findall(r"^│ (--[a-z-]+)", each, re.MULTILINE) for each in panels}
    assert list(options) == ["Common options", "Model options", "Server options", "Other options"]
    assert len(options["Common options"]) == 10
    settings = [option_name(key) for key, option in OPTIONS.items() if option.scope != "file"]
    listed = [name for names in options.values() for name in names]
    assert sorted(listed) == sorted([*settings, "--profile", "--all", "--yes", "--help"])


def test_mistyped_commands_and_options_are_corrected_and_keys_are_not_echoed():
    assert onebit("version").stdout == onebit("--version").stdout == f"onebit {__version__}\n"
    assert "Did you mean serve?" in onebit("serv", code=2).stderr
    assert onebit_json("plan", "--paralel", "2", code=2)["error"]["code"] == "usage"
    corrected = onebit(
        "serve", "m.gguf", "-ctk", "q8_0", "--mlock", "-np", "2", "--", "-s", "1", code=2
    ).stderr
    assert corrected.endswith("onebit serve m.gguf -np 2 -- -ctk q8_0 --mlock -s 1\n")
    assert "hunter2" not in onebit("serve", "--api-key", "hunter2", code=2).stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve --device h", "hrx hip"),
        ("plan --profile strix", "strix-halo-hrx"),
        ("serve ti", "tiny"),
        ("ver", "verify version"),
    ],
)
def test_shell_completion(home, tiny, line, expected):
    (home / "config.yaml").write_text(f"model_dirs: {tiny.parent}")
    env = {
        "_ONEBIT_COMPLETE": "complete_bash",
        "COMP_WORDS": f"onebit {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    assert onebit(env=env).stdout.split() == expected.split()
