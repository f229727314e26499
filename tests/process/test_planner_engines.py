"""Plans that need an engine to ask, or a shell to run them."""

import shlex
import subprocess

from tests.support import headers, machines
from tests.support.cli import onebit
from tests.support.planning import plan, refusal, write_profile
from tests.support.standin import HALO, HRX, standin


def test_on_an_unknown_engine_the_rules_of_its_device_hold(tmp_path, tiny, sysroot):
    machines.strix_point(sysroot)
    assert "gfx1100 and gfx1151" in refusal(3, tiny, "--device", "hrx")
    binary = standin(tmp_path / "e", devices=[HRX.replace("8060S Graphics (gfx1151)", "890M (gfx1150)")])
    assert "hrx-gfx" in refusal(3, tiny, "--device", "hrx", "--llama-server", binary)


def test_the_printed_command_gives_the_same_argv(tmp_path):
    path = headers.model(tmp_path / "My Models" / "é.gguf")
    options = [
        path,
        "--device",
        "cpu",
        "--env",
        "A=$(b) 'c'",
        "--",
        "--chat-template-kwargs",
        '{"a": "it\'s 5% $x"}',
    ]
    line = onebit("plan", *options).stdout.splitlines()[-1]
    assert shlex.split(line)[0] == "env"
    printed = subprocess.run(
        ["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True, check=True
    )
    found = plan(*options)
    assert printed.stdout.split("\0")[:-1] == ["env", "GGML_NO_BACKTRACE=1", "A=$(b) 'c'", *found["argv"]]


def test_a_profile_gets_an_engine_of_its_family_or_is_refused(tmp_path, tiny, home):
    write_profile(home, "fork", "family: strix-halo\ndevice: vulkan")
    onebit(
        "engine", "add", "plain", "--binary", standin(tmp_path / "a", devices=[HALO]), "--family", "upstream"
    )
    assert "--family strix-halo" in onebit("serve", tiny, "--profile", "fork", code=3).stderr
    onebit(
        "engine", "add", "fork", "--binary", standin(tmp_path / "b", devices=[HALO]), "--family", "strix-halo"
    )
    assert plan(tiny, "--profile", "fork")["engine"]["name"] == "fork"
