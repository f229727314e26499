"""What the status says of a running engine, from one poll to the next."""

from tests.support.cli import onebit
from tests.support.serving import serving, until
from tests.support.standin import standin


def test_a_template_is_read_once_for_each_plan(tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ tools }}{{ messages }}")
    args = (tiny, "--llama-server", standin(tmp_path / "engine"), "--device", "cpu")
    with serving(*args, "--", "--chat-template-file", template) as server:
        assert server.model()["supports_tools"]
        template.write_text("{{ messages }}")
        assert server.model()["supports_tools"]
        onebit("reload")
        assert not server.model()["supports_tools"]


def test_an_answer_that_stands_still_is_reported_before_its_engine_is_replaced(tiny, tmp_path):
    args = (tiny, "--llama-server", standin(tmp_path / "engine"), "--device", "cpu", "-np", "1")
    with serving(*args, "--drain-timeout", "0") as server:
        assert not server.model()["stalled"]
        with server.stream("do:stall"):
            model = until(lambda: (found := server.model())["stalled"] and found)
        assert (model["state"], model["restarts"]) == ("ready", {})
        assert "It is replaced after 60 s." in model["detail"]
