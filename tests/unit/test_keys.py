"""Key files as people type them, the keys that onebit makes, and usage on disk."""

import json
import stat
from collections import Counter
from unittest.mock import Mock, patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.config import keys
from onebit.config.keys import Role
from onebit.errors import UsageError
from onebit.gateway.auth import Keyring
from onebit.host import usage_log
from onebit.host.usage_log import Account, Ledger
from tests.support.planning import call, succeeds


def keyring_of(path):
    keyring = Keyring(Mock())
    keyring.read_from(path and str(path), enabled=True, must_ask=False)
    return keyring


def who(keyring, secret):
    caller = keyring.caller({"Authorization": f"Bearer {secret}"}, is_private_socket=False)
    return caller.key and (caller.key.name, caller.role, caller.key_number)


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("sk-a # tablet", "sk-a"),
        ("sk-a\t; the old phone", "sk-a"),
        ('"sk-b"', "sk-b"),
        ("'a,b'  // quoted", "a,b"),
        ("  sk-c  ", "sk-c"),
        ("export ONEBIT_API_KEY='sk-d'", "sk-d"),
        ("- sk-e", "sk-e"),
        ("Bearer sk-f", "sk-f"),
        ("ann: sk-g", "sk-g"),
        ("pa#ss;word", "pa#ss;word"),
        ("user:password", "user:password"),
        ("'a few words'", "a few words"),
        ("- ann: Bearer sk-h", "sk-h"),
        ("API_KEY = sk-i", "sk-i"),
        ("//c2VjcmV0KEY==", "//c2VjcmV0KEY=="),
        ("MONKEY==", "MONKEY=="),
        ("k", "k"),
    ],
)
def test_a_line_is_read_as_meant_and_is_an_ordinary_key(line, secret, tmp_path):
    (file := tmp_path / "keys").write_bytes(
        f"\ufeff# ours\r\n\r\n{line}\r\n; old keys\r\n// older\r\n".encode()
    )
    keyring = keyring_of(file)
    assert who(keyring, secret)[1:] == (Role.USER, 1)
    assert who(keyring, line.strip()) == who(keyring, secret)
    assert [who(keyring, each) for each in ("; old keys", "old keys", "// older", "", secret[:-1])] == [
        None
    ] * 5
    assert keys.secret_to_send(str(file)) == secret


@pytest.mark.parametrize(
    "line",
    [
        "a,b",
        "sk-a,",
        "Old keys:",
        "sk-x tablet",
        "admin: # revoked",
        "ann: #lost",
        "API_KEY=",
        "---",
        "[family]",
        "admin:sk-x",
        '""',
        "sk-\u201ca\u201d",
        "x" * 5000,
    ],
)
def test_a_line_that_is_in_doubt_is_refused_by_its_number_and_not_shown(line, tmp_path):
    (file := tmp_path / "keys").write_text(f"sk-good\n{line}\n")
    with pytest.raises(UsageError, match=r"keys, line 2\b") as refused:
        keys.read_keys(str(file)).checked()
    assert line not in refused.value.message.replace(str(file), "")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab #;/,:'\"-=\tKEY\x0c\xa0", max_size=14))
def test_any_line_is_a_key_a_comment_or_a_problem_and_never_opens_the_server(tmp_path, line):
    (file := tmp_path / "keys").write_text(line)
    found = keys.read_keys(str(file))
    assert found.are_asked_for and len(found.keys) + len(found.problems) == 1
    assert all(each.role is Role.USER and keys.digest_of("") not in each.digests for each in found.keys)


def test_a_line_that_is_removed_stops_working_at_once_and_the_others_keep_name_and_number(tmp_path):
    (file := tmp_path / "keys").write_text("sk-a # tablet\nadmin: sk-b\nsk-c # was sk-old\nsk-d # tablet\n")
    keyring = keyring_of(file)
    before = {secret: who(keyring, secret) for secret in ("sk-a", "sk-b", "sk-c", "sk-d")}
    assert [(name.partition("-")[0], role) for name, role, _ in before.values()] == [
        ("tablet", Role.USER), ("file", Role.ADMIN), ("file", Role.USER), ("tablet", Role.USER)
    ]  # fmt: skip
    assert len({name for name, *_ in before.values()}) == 4
    file.write_text("admin: sk-b\na,b\nsk-c\n")
    assert [who(keyring, each) for each in before] == [None, before["sk-b"], before["sk-c"], None]
    assert who(keyring_of(file), "sk-c")[0] == before["sk-c"][0]
    file.unlink()
    assert (who(keyring, "sk-b"), keyring.asks_for_keys) == (None, True)


def test_a_file_that_could_not_be_read_is_read_again_and_a_doubled_key_has_its_higher_role(tmp_path):
    (file := tmp_path / "keys").write_text("admin: sk-a\nsk-a\n")
    with patch("onebit.config.key_lines.read_text", side_effect=UsageError("Too many open files.")):
        keyring = keyring_of(file)
    assert who(keyring, "sk-a") is None
    keyring.refresh(retry=True)
    assert who(keyring, "sk-a")[1] is Role.ADMIN
    assert [each.role for each in keys.read_keys(str(file)).keys] == [Role.ADMIN]


def test_a_server_whose_last_key_goes_during_a_reload_stays_closed():
    (keyring := Keyring(Mock())).read_from(None, enabled=True, must_ask=True)
    assert keyring.caller({}, False).role is Role.ANONYMOUS


def test_a_key_that_onebit_makes_is_stored_hashed_and_closes_a_running_server_for_good(home):
    keyring = keyring_of(None)
    assert keyring.caller({}, False).role is Role.ADMIN
    agents = [keys.add_agent_secret(), keys.add_agent_secret()]
    assert keyring.caller({}, False).role is Role.ADMIN
    secret = keys.add("Ann", admin=False, models=["chat"])
    assert who(keyring, secret)[:2] == ("Ann", Role.USER)
    assert [who(keyring, each)[:2] for each in agents] == [("agent", Role.USER)] * 2
    for path in home.rglob("*key*.json"):
        assert not any(each in path.read_text() for each in (secret, *agents))
        assert (json.loads(path.read_text())["format"], stat.S_IMODE(path.stat().st_mode)) == (1, 0o600)
    keys.remove(keys.removable("ann", None).name)
    assert (who(keyring, secret), keyring.caller({}, False).role) == (None, Role.ANONYMOUS)


def test_a_store_that_is_damaged_or_newer_opens_nothing_and_is_not_overwritten(home):
    for text in ("{", '{"format": 2, "keys": []}', '{"format": 1, "keys": [{"name": 5}]}'):
        (home / "keys.json").write_text(text)
        assert keyring_of(None).caller({}, False).role is Role.ANONYMOUS
        with pytest.raises(UsageError, match=r"keys\.json"):
            keys.add("ann", False, ())
        assert (home / "keys.json").read_text() == text


@pytest.mark.parametrize(
    ("name", "admin", "models"),
    [("ANN", False, ()), ("Owner", False, ()), ("a b", False, ()), ("bob", True, ("m",))],
)
def test_a_key_that_could_be_taken_for_another_is_not_made(name, admin, models):
    keys.add("ann", False, ())
    with pytest.raises(UsageError):
        keys.add(name, admin, models)
    assert [each["name"] for each in succeeds("key", "list")["keys"]] == ["ann"]


def test_the_list_has_a_files_keys_and_says_where_to_remove_them(home, tmp_path):
    (file := tmp_path / "keys").write_text("sk-a # tablet\n")
    (home / "config.yaml").write_text(f"api_key_file: {file}\n")
    code, listed = call("key", "list")
    assert (code, listed["keys"][0]["from"], "sk-a" in str(listed)) == (0, f"{file}, line 1", False)
    with pytest.raises(UsageError) as refused:
        keys.removable("tablet", str(file))
    assert f"{file}, line 1" in refused.value.hint


def test_usage_adds_up_over_servers_and_a_damaged_day_is_kept_and_costs_no_other(home):
    def ledger(*days):
        made = Ledger()
        made.add((Account(day, "id", "m\udcff"), Counter(requests=1, prompt_tokens=5)) for day in days)
        return made

    for _ in range(2):
        usage_log.add_to_files(ledger("2026-01-01", "2026-01-02"))
    (damaged := home / "state" / "usage" / "2026-01-02.json").write_text("{")
    with pytest.raises(UsageError):
        usage_log.add_to_files(unsaved := ledger("2026-01-02", "2026-01-03"))
    assert (damaged.read_text(), [each.day for each in unsaved]) == ("{", ["2026-01-02"])
    rows = usage_log.read_usage().rows_by_key()["id"]
    assert [(row["day"], row["prompt_tokens"]) for row in rows] == [("2026-01-03", 5), ("2026-01-01", 10)]
