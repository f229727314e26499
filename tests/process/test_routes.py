"""Every row of the route table does what it says, on a running server."""

import pytest

from onebit.config.schema import Settings
from onebit.gateway.auth import Guard, end_user_in
from onebit.gateway.routes import ROUTES, route_of
from onebit.scheduler.request import Caller, Role
from tests.support.serving import serving
from tests.support.standin import journal, standin

CALLS = [
    (
        method.replace("OTHER", "DELETE"),
        path.replace("*", "anything" if path.endswith("/*") else "/anything"),
        row,
    )
    for row in ROUTES
    for method in row.methods.split()
    for path in row.paths.split()
]


def test_no_row_is_hidden_by_another_and_a_route_in_none_is_an_administrators():
    assert [(method, path) for method, path, row in CALLS if route_of(method, path) is not row] == []
    assert route_of("DELETE", "/api/tags") is route_of("GET", "/api/unknown")
    assert {route_of(method, "/new").role for method in ("GET", "POST", "DELETE")} == {Role.ADMIN}


def test_each_row_asks_for_the_role_that_it_names_and_loads_a_model_only_if_it_may(tiny, tmp_path):
    fake = standin(tmp_path / "engine")
    options = (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1", "--alias", "m")
    key = {"X-Api-Key": "secret"}
    with serving(*options, env={"ONEBIT_API_KEY": "secret"}) as server:
        server.http.post("/onebit/unload", headers=key).raise_for_status()
        for method, path, row in CALLS:
            status = server.http.request(method, path, json={"model": "m"}).status_code
            assert (status == 401) == (row.role > Role.ANONYMOUS), (method, path)
            if not row.loads_model:
                answer = server.http.request(method, path, json={"model": "m"}, headers=key)
                assert answer.status_code not in (401, 500) and "secret" not in answer.text, (method, path)
        assert (server.model()["state"], len(journal(fake, "start"))) == ("unloaded", 1)
        assert server.instance.get("/onebit/key") == {"key": "secret"}


@pytest.mark.parametrize(
    ("keys", "offered", "private", "caller"),
    [
        ((), "", False, Caller(Role.ADMIN)),
        (("a", "b"), "b", False, Caller(Role.ADMIN, 2)),
        (("a", "b"), "c", False, Caller(Role.ANONYMOUS)),
        (("a", "b"), "", True, Caller(Role.OWNER)),
    ],
)
def test_who_a_caller_is(keys, offered, private, caller):
    assert Guard(Settings(), keys).caller({"X-Api-Key": offered}, private) == caller


def test_the_end_user_is_read_in_each_api_and_never_recorded(tiny, tmp_path):
    named = [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}]
    assert [end_user_in(each) for each in (*named, {"user": 5, "metadata": []})] == ["ann"] * 3 + [None]
    with serving(
        tiny, "--llama-server", standin(tmp_path / "engine"), "--device", "cpu", "-np", "1"
    ) as server:
        assert server.chat(user="ann@example.org").status_code == 200
        assert "example.org" not in server.http.get("/onebit/requests").text
    assert "example.org" not in server.instance.log.read_text()
