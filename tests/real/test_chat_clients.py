"""The Python examples in docs/clients.md, run as they are printed."""

import re
from pathlib import Path

from tests.support.serving import serving

PAGE = Path(__file__).parents[2] / "docs/clients.md"


def test_the_sdk_examples_work(engine, model, capsys):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(examples) == 3
    args = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "512")
    with serving(*args, "--", "--temp", "0", env={"ONEBIT_API_KEY": "YOUR_KEY"}) as server:
        for example in examples:
            exec(example.replace("http://127.0.0.1:8000", server.url), {})
            assert "The capital of France is Paris." in capsys.readouterr().out
