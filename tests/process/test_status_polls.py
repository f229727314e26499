"""What the status says of a running engine, from one poll to the next."""

from tests.support.cli import onebit
from tests.support.serving import serving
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
