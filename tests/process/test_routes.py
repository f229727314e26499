"""Every row of the route table does what it says for each role, on a running server."""

from onebit.config import keys
from onebit.config.keys import Role
from onebit.gateway.auth import end_user_in
from onebit.gateway.routes import ROUTES, route_of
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
# Opening a route to more callers takes an edit here too.
WITHOUT_A_KEY = "/ /health /v1/health /onebit /onebit/ /onebit/static/*"
FOR_ORDINARY_KEYS = """
/v1/chat/completions /chat/completions /v1/responses /responses /v1/messages /v1/completions
/completion /completions /infill /v1/embeddings /embeddings /v1/embedding /embedding
/v1/rerank /rerank /v1/reranking /reranking /v1/systemone /systemone
/v1/audio/transcriptions /audio/transcriptions /v1/audio/speech /audio/speech /v1/tts /tts
/v1/chat/completions/input_tokens /chat/completions/input_tokens /v1/responses/input_tokens /responses/input_tokens
/v1/messages/count_tokens /v1/models /models /v1/models/* /onebit/requests /onebit/usage /loads /v1/loads
/api/chat /api/generate /api/embed /api/embeddings /api/version /api/tags /api/ps /api/show /api/pull /api/*
"""


def test_no_row_is_hidden_by_another_and_a_route_in_none_is_an_administrators():
    assert [(method, path) for method, path, row in CALLS if route_of(method, path) is not row] == []
    assert route_of("DELETE", "/api/tags") is route_of("GET", "/api/unknown")
    assert {route_of(method, "/new").role for method in ("GET", "POST", "DELETE")} == {Role.ADMIN}


def test_only_the_listed_routes_are_open_to_less_than_an_administrator():
    for role, listed in ((Role.ANONYMOUS, WITHOUT_A_KEY), (Role.USER, FOR_ORDINARY_KEYS)):
        rows = [row for row in ROUTES if row.role is role and row.methods != "OPTIONS"]
        assert {path for row in rows for path in row.paths.split()} == set(listed.split())


def test_each_row_asks_for_the_role_that_it_names_and_loads_a_model_only_if_it_may(tiny, tmp_path):
    fake = standin(tmp_path / "engine")
    options = (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1", "--alias", "m")
    secrets = {
        Role.ANONYMOUS: "wrong",
        Role.USER: keys.add("ann", False, ()),
        Role.ADMIN: keys.add("root", True, ()),
        Role.OWNER: "owners-secret",
    }
    with serving(*options, env={"ONEBIT_API_KEY": secrets[Role.OWNER]}) as server:
        server.instance.post("/onebit/unload")
        for may_load in (False, True):
            for method, path, row in [each for each in CALLS if each[2].loads_model == may_load]:
                for role, secret in secrets.items():
                    answer = server.http.request(
                        method, path, json={"model": "m"}, headers={"X-Api-Key": secret}
                    )
                    refusal = None if role >= row.role else 401 if role is Role.ANONYMOUS else 403
                    status = answer.status_code
                    assert (status if status in (401, 403) else None) == refusal, (method, path, role)
                    assert "unexpected" not in answer.text, (method, path, role)
                    assert not any(each in answer.text for each in secrets.values()), (method, path, role)
            assert may_load or (server.model()["state"], len(journal(fake, "start"))) == ("unloaded", 1)


def test_the_end_user_is_read_in_each_api_and_never_recorded(tiny, tmp_path):
    named = [{"user": "ann"}, {"safety_identifier": "ann"}, {"metadata": {"user_id": "ann"}}]
    assert [end_user_in({}, each) for each in (*named, {"user": 5, "metadata": []})] == ["ann"] * 3 + [None]
    assert end_user_in({"X-OpenWebUI-User-Id": "bob"}, named[0]) == "bob"
    with serving(
        tiny, "--llama-server", standin(tmp_path / "engine"), "--device", "cpu", "-np", "1"
    ) as server:
        assert server.chat(user="ann@example.org").status_code == 200
        assert "example.org" not in server.http.get("/onebit/requests").text
    assert "example.org" not in server.instance.log.read_text()
