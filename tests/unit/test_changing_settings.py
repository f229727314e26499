"""`set`, `unset` and `edit`, of a profile and of config.yaml."""

import os
import shlex
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.cli import main, output
from onebit.config import profiles
from onebit.config.layers import from_file
from onebit.config.schema import OPTIONS
from onebit.host import instances

BY_METAVAR = {
    "N": (["2"], 2),
    "N|all|auto": (["ALL"], "all"),
    "SIZE": (["1G"], 1024),
    "SECONDS": (["5m"], 300),
    "": (["off"], False),
    **dict.fromkeys(("MODEL", "FILE|none", "PATH"), (["/a b/c"], "/a b/c")),
    **dict.fromkeys(("NAME", "ID", "ADDRESS", "ORIGIN", "TEXT"), (["no"], "no")),
}
BY_KEY = {
    "env": (["A=1", "B=x y"], {"A": "1", "B": "x y"}),
    "args": (["--temp", "0.6", "--", "-s", "1"], ("--temp", "0.6", "-s", "1")),
    "extends": (["strix-halo-hrx", "dflash2-concurrent"], ("strix-halo-hrx", "dflash2-concurrent")),
    "presets": (["{cold: {force: {temp: 0}}}"], {"cold": {"force": {"temperature": 0}}}),
    "description": (["a: #b\nc"], "a: #b\nc"),
    "ignore_rule": (["hrx-pin-auto-context"], ("hrx-pin-auto-context",)),
    "rpc": (["a:1", "b:2"], ("a:1", "b:2")),
    "alias": (["[a, b]"], ("a", "b")),
    "allow_host": (["[::1]"], ("[::1]",)),
}
TYPED = """\
# mine
env:  # for the GPU
  # first
  A: 1  # why
  B: '#2'
presets:
  qwen3.5:
    defaults: {temp: 0.6}  # as its card says
    force: &cold
      top_k: 1
  other:
    force: *cold
# the end
"""


@pytest.fixture
def mine(home):
    (home / "profiles").mkdir()
    (path := home / "profiles" / "mine.yaml").write_text(TYPED)
    return path


@pytest.fixture
def run(capsys):
    def run(line, *words, code=0):
        status, said = main.run([*shlex.split(line), *words]), "".join(capsys.readouterr())
        assert status == code, said
        return said

    return run


@pytest.fixture
def editor(monkeypatch):
    """Makes EDITOR a program that runs a statement on the file `f`."""

    def use(statement):
        program = f"import sys, pathlib; f = pathlib.Path(sys.argv[1]); {statement}"
        monkeypatch.setenv("VISUAL", shlex.join([sys.executable, "-S", "-c", program]))

    return use


def example(key):
    kind = OPTIONS[key].type
    if key in BY_KEY:
        return BY_KEY[key]
    words, value = ([kind.choices[1]], kind.choices[1]) if kind.choices else BY_METAVAR[kind.metavar]
    return words, (value,) if kind.repeats else value


@pytest.mark.parametrize("key", OPTIONS)
def test_every_key_of_a_profile_can_be_set_taken_back_and_unset(mine, run, key):
    mine.write_text("# mine\nformat: 1\n")
    words, value = example(key)
    run("profile set mine", key, *words)
    assert from_file(mine).values == {key: value}
    run("profile set mine", key, "null")
    assert from_file(mine).values == {key: None}
    run("profile unset mine", key)
    assert mine.read_text() == "# mine\nformat: 1\n"


@pytest.mark.parametrize(
    ("line", "old", "new"),
    [
        ("set mine env.A 2", "A: 1  # why", "A: '2'  # why"),
        ("set mine env.C null", "'#2'\n", "'#2'\n  C: null\n"),
        ("unset mine env.B", "  B: '#2'\n", ""),
        ("unset mine env.Z", "", ""),
        ("unset mine presets.other", "  other:\n    force: *cold\n", ""),
        ("set mine presets.other.force.top-k 2", "force: *cold\n", "force:\n      top_k: 2\n"),
        ("set mine presets.new {}", "*cold\n", "*cold\n  new: {}\n"),
        (
            "set mine presets.qwen3.5.defaults.temperature 1",
            "defaults: {temp: 0.6}  # as its card says",
            "# as its card says\n    defaults:\n      temperature: 1",
        ),
        (
            "set mine presets.other.defaults.think off",
            "*cold\n",
            "*cold\n    defaults:\n      chat_template_kwargs:\n        enable_thinking: false\n",
        ),
        (
            "set mine presets.other.defaults.stop [INST] '###'",
            "*cold\n",
            "*cold\n    defaults:\n      stop:\n      - '[INST]'\n      - '###'\n",
        ),
        (
            "set mine env Z=z",
            TYPED[7 : TYPED.index("presets")],
            "# for the GPU\n# first\n# why\nenv:\n  Z: z\n",
        ),
    ],
)
def test_a_nested_key_changes_alone_and_comments_stay(mine, run, line, old, new):
    run(f"profile {line}")
    assert mine.read_text() == TYPED.replace(old, new)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")).filter("null".__ne__))
def test_any_text_is_stored_as_typed(mine, run, text):
    mine.write_text(TYPED)
    run("profile set mine env.A --", text)
    assert from_file(mine).env == {"A": text, "B": "#2"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("port many", "port cannot be"),
        ("paralel 2", "Did you mean parallel?"),
        ("port.x 2", "no keys within it"),
        ("threads 1 2", "takes one value"),
        ("threads", "No value"),
        ("env.1 x", "variable names"),
        ("extends mine", "in a circle"),
        ("extends nothing", "no profile named"),
        ("args --port 1", "onebit owns it"),
        ("ignore_rule nothing", "no rule"),
        ("presets.other.force.temprature 1", "Did you mean temperature?"),
        ("presets.other.force.top_k many", "a whole number"),
        ("presets.qwen3.5.force.top_k 2", "cannot edit safely"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(mine, run, line, cause):
    assert cause in run(f"profile set mine {line}", code=2)
    assert mine.read_text() == TYPED


def test_a_bad_value_in_the_file_can_be_set_right(mine, run):
    mine.write_text("port: many\n")
    run("profile set MINE port 1")
    assert mine.read_text() == "port: 1\n"


def test_a_first_preset_keeps_the_inherited_ones_and_unset_says_what_applies(mine, run):
    run("profile save child --profile mine --env A=3")
    run("profile set child presets.more.force.seed 1")
    assert list(profiles.stack("child").settings.presets) == ["qwen3.5", "other", "more"]
    assert "profile mine sets applies: env.A: 1" in run("profile unset child env.A")


def test_a_secret_is_not_shown_and_makes_the_file_private(mine, run):
    assert "hunter22" not in run("profile set mine env.HF_TOKEN hunter22")
    assert mine.stat().st_mode & 0o777 == 0o600


def test_a_shipped_profile_is_copied_by_its_first_change_and_a_missing_one_is_not_made(mine, run):
    shipped = profiles.find("strix-halo-hrx").read_text()
    run("profile unset strix-halo-hrx port")
    run("profile save child --profile strix-halo-hrx")
    assert "in a circle" in run("profile set strix-halo-hrx extends child", code=2)
    for line in ("set mien port 1", "unset mien port", "edit mien"):
        assert "Did you mean mine?" in run(f"profile {line}", code=2)
    assert set(profiles.own()) == {"mine", "child"}
    assert "hides the shipped" in run("profile unset strix-halo-hrx parallel")
    assert profiles.stack("strix-halo-hrx").settings.given == {"description", "device"}
    run("profile remove strix-halo-hrx")
    assert profiles.find("strix-halo-hrx").read_text() == shipped


def test_a_reload_is_named_only_for_a_server_that_uses_the_file(mine, run):
    run("profile save child --profile mine")
    run("profile save unused")
    pid = os.getpid()
    instances.Instance(pid, instances.start_mark(pid), 8001, "", "", profiles=["child"]).register()
    assert "`onebit reload --port 8001`" in run("profile set mine threads 2")
    assert "`onebit reload --port 8001`" in run("config set threads 2")
    assert "`onebit stop --port 8001`" in run("profile set child port 2")
    assert "onebit reload" not in run("profile set mine threads 2") + run("profile set unused threads 2")


@pytest.mark.parametrize("command", ["profile edit mine", "config edit"])
def test_a_bad_edit_is_not_stored_and_the_next_one_goes_on_with_it(home, mine, run, editor, command):
    (path := mine if "mine" in command else home / "config.yaml").write_text(TYPED)
    editor("f.write_text(f.read_text() + 'port: many\\n')")
    assert "line 14: port cannot be" in run(command, code=2)
    assert path.read_text() == TYPED and list(profiles.own()) == ["mine"]
    editor("f.write_text(f.read_text().replace('many', '1'))")
    run(command)
    assert path.read_text() == TYPED + "port: 1\n" and not list(path.parent.glob(".*"))


def test_on_a_terminal_a_bad_edit_goes_back_to_the_editor(mine, run, editor, monkeypatch):
    monkeypatch.setattr(output, "confirm", lambda question: "port cannot be" in question)
    editor("f.write_text('port: 1' if 'many' in f.read_text() else 'port: many')")
    run("profile edit mine")
    assert mine.read_text() == "port: 1"


@pytest.mark.parametrize(("statement", "code"), [("pass", 0), ("f.write_text('')", 2), ("sys.exit(1)", 1)])
def test_an_edit_that_is_given_up_leaves_nothing(mine, run, editor, statement, code):
    editor(statement)
    run("profile edit mine", code=code)
    assert mine.read_text() == TYPED and list(mine.parent.iterdir()) == [mine]


def test_a_change_made_during_an_edit_is_not_overwritten(mine, run, editor):
    editor("f.write_text('port: 1'); f.with_name('mine.yaml').write_text('port: 2')")
    said, (draft,) = run("profile edit mine", code=1), mine.parent.glob(".*")
    assert (mine.read_text(), draft.read_text()) == ("port: 2", "port: 1") and str(draft) in said
