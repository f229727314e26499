"""Build the pin for gfx1151 with Debian testing's ROCm, through onebit as installed from its wheel.

The engine must then serve and pass `verify` on the CPU, and say why it finds no GPU. The root takes 5 GB, and
the build about 80 CPU minutes. Both are reused, and an interrupted build resumes.
"""

import json

from scripts import testbed
from scripts.machines.debian import ONEBIT, Root, arguments, demand, first_answer, make_root, step
from tests.support.serving import free_port

_PACKAGES = ("python3-venv", "git", "g++", "hipcc", "libhipblas-dev", "librocblas-dev")
_NO_DEVICE = "no ROCm-capable device is detected"


def check_on_the_cpu(root: Root, model: str) -> None:
    step("Serve and verify on the CPU")
    port = free_port()
    with root.running(ONEBIT, "serve", model, "--device", "cpu", "--port", port) as server:
        answer = first_answer(server, port, "What is the capital of France?", minutes=5)
    demand("Paris" in answer, "the engine answers rightly", answer)
    root.run(ONEBIT, "verify", model, "--device", "cpu", "--parallel", "2", "-c", "2048")


def check_without_a_gpu(root: Root, model: str) -> None:
    step("Ask for the GPU that is not there")
    done = root.capture(ONEBIT, "serve", model, "--device", "hip", "--port", free_port())
    print(done.stderr)
    demand(done.returncode == 5 and _NO_DEVICE in done.stderr, "serve gives the engine's own reason")
    checks = {
        each["name"]: each for each in json.loads(root.capture(ONEBIT, "doctor", "--json").stdout)["checks"]
    }
    demand(_NO_DEVICE in checks["engine hip"]["detail"], "so does doctor", checks["engine hip"])


def main() -> None:
    parser = arguments(__doc__, "hip")
    parser.add_argument("--jobs", help="Compilers at once.")
    given = parser.parse_args()
    root = make_root(given.root, "forky", _PACKAGES)
    root.install_onebit("cmake", "ninja")
    step("Build")
    jobs = ["--jobs", given.jobs] if given.jobs else []
    root.run(ONEBIT, "build", "--device", "hip", "--gfx", "gfx1151", *jobs, hours=8)
    model = root.copy_in(testbed.chat_model(), "/root/chat.gguf")
    check_on_the_cpu(root, model)
    check_without_a_gpu(root, model)


if __name__ == "__main__":
    main()
