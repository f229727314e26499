"""Fetching, and the GPU recipes, on repositories and toolchains that the tests make."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from onebit.builds import pins, store
from onebit.builds.recipe import best_buildable_device
from onebit.cli.main import run
from onebit.config.files import sha256_file
from tests.support import projects
from tests.support.cli import onebit, onebit_json
from tests.support.projects import answer_of, answering, commit, git

BRANCH = "1bit/hrx-vulkan-patched"
BACKEND = """\
import os
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{folder}/holder-1.0.dist-info")
    with open(f"{folder}/holder-1.0.dist-info/METADATA", "w") as file:
        file.write("Metadata-Version: 2.1\\nName: holder\\nVersion: 1.0\\n")
    return "holder-1.0.dist-info"
"""


@pytest.fixture(autouse=True)
def _isolated(home, tmp_path, monkeypatch):
    projects.isolate(tmp_path, monkeypatch)
    monkeypatch.delenv("ONEBIT_ENGINE_SOURCE")


@pytest.fixture
def repin(monkeypatch):
    """Change parts of a shipped pin, for builds in this process."""
    table = pins.all_pins()
    monkeypatch.setattr(pins, "all_pins", lambda: table)

    def change(name, patches=(), **parts):
        changed = {key: getattr(table[name], key).model_copy(update=values) for key, values in parts.items()}
        table[name] = table[name].model_copy(update=changed | {"patches": patches})

    return change


@pytest.fixture
def build(capsys):
    def building(*args, code=0):
        assert run(["build", "--json", *map(str, args)]) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"stderr": printed.err}

    return building


def cmake_cache(built):
    lines = (Path(built["binary"]).parents[1] / "CMakeCache.txt").read_text().splitlines()
    return {line.partition(":")[0]: line.partition("=")[2] for line in lines}


def forget_builds(home):
    for name in store.names():
        onebit("engine", "remove", name, "--yes")
    shutil.rmtree(home / "cache")


def test_a_commit_is_fetched_by_its_full_or_short_id(tmp_path):
    origin = projects.project(tmp_path / "origin")
    first, second = commit(origin), commit(origin, answering("two"))
    git(origin, "tag", first[:8], second)
    built = onebit_json("build", "--git", origin.as_uri(), "--commit", second)
    assert (answer_of(built["binary"]), built["version"]) == ("two", f"1 ({second[:7]})")
    built = onebit_json("build", "--git", origin.as_uri(), "--commit", first[:8].upper())
    assert (answer_of(built["binary"]), built["commit"], built["pin"]) == ("one", first, None)
    assert "No branch or tag" in onebit("build", "--git", origin, "--commit", "0000000", code=4).stderr
    assert "Reaching" in onebit("build", "--git", tmp_path / "gone", "--commit", first, code=4).stderr

    shutil.rmtree(origin)
    onebit("engine", "remove", built["name"], "--yes")
    assert onebit_json("build", "--git", origin.as_uri(), "--commit", first[:8])["compiled"]


@pytest.fixture
def mirrored(tmp_path, monkeypatch, repin):
    """The upstream pin, with a repository that answers `git` and a source release that answers `mirror`."""
    origin, release = projects.project(tmp_path / "origin", "git"), tmp_path / "holder-1.0"
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    projects.project(release / "vendor/llama.cpp", "mirror")
    files = {"pyproject.toml": system, "backend.py": BACKEND, "vendor/llama.cpp/.git": "gitdir: ../../gone"}
    projects.write(release, files)
    archive = projects.write(tmp_path / "index", {"holder-1.0.tar.gz": ""}) / "holder-1.0.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(release, release.name)
    monkeypatch.setenv("PIP_FIND_LINKS", str(archive.parent))
    repin(
        "upstream",
        repository={"url": origin.as_uri(), "commit": commit(origin)},
        mirror={"package": "holder", "version": "1.0", "sha256": sha256_file(archive)},
    )
    return origin, archive


def test_the_pin_comes_from_git_and_else_from_the_mirror(mirrored, build, home):
    built = build()
    assert (answer_of(built["binary"]), built["pin"], built["family"]) == ("git", "upstream", "upstream")
    assert built["name"] == f"cpu-{built['commit'][:7]}"

    forget_builds(home)
    shutil.rmtree(mirrored[0])
    built = build()
    assert answer_of(built["binary"]) == "mirror" and "mirror instead" in built["stderr"]
    assert not (Path(built["binary"]).parents[2] / "src/.git").exists()


def test_the_pins_patches_are_applied_unless_the_plain_pin_is_asked_for(mirrored, repin, build, tmp_path):
    origin, _ = mirrored
    patch = tmp_path / "answer.patch"
    projects.write(origin, answering("patched"))
    patch.write_text(git(origin, "diff") + "\n")
    repin("upstream", patches=(str(patch),))
    patched, plain = build("--device", "cpu"), build("--device", "cpu", "--no-patches")
    assert (answer_of(patched["binary"]), answer_of(plain["binary"])) == ("patched", "git")
    assert ([each["name"] for each in patched["patches"]], plain["patches"]) == (["answer.patch"], [])
    assert plain["name"] != patched["name"] and plain["pin"] == "upstream"


def test_the_mirror_must_have_its_checksum(mirrored, build, home, monkeypatch):
    monkeypatch.setenv("ONEBIT_ENGINE_SOURCE", "mirror")
    archive = mirrored[1]
    right = archive.read_bytes()
    archive.write_bytes(right + b"\0")
    projects.write(home, {"cache/sources/holder-1.0.tar.gz": "half a download"})
    assert "HASHES" in build(code=4)["error"]["message"]
    archive.write_bytes(right)
    assert answer_of(build()["binary"]) == "mirror"


@pytest.fixture
def fork(tmp_path, monkeypatch, repin):
    """The hrx pin: short ids in two repositories, the first on a branch that is not the default."""
    origin, runtime = projects.project(tmp_path / "fork", "base", hrx=True), tmp_path / "hrx-system"
    commit(origin)
    git(origin, "switch", "-c", BRANCH)
    pinned, paired = commit(origin, answering("pinned")), commit(runtime, projects.RUNTIME)
    commit(runtime, {"hrx.c": "int hrx(void) { return 2; }\n"})
    repin(
        "hrx",
        repository={"url": origin.as_uri(), "commit": pinned[:7]},
        runtime={"url": runtime.as_uri(), "commit": paired[:7]},
    )
    projects.therock(tmp_path / "sysroot/opt/rocm-therock")
    monkeypatch.setenv("CCACHE_COMPILERTYPE", "gcc")  # It would go by the stand-in's name.
    monkeypatch.setenv("CMAKE_PREFIX_PATH", str(projects.vulkan_sdk(tmp_path / "sdk")))
    return origin, pinned, runtime, paired


def test_the_hrx_recipe(fork, build, tmp_path):
    _, pinned, runtime, paired = fork
    projects.with_gpu(tmp_path / "sysroot", "0x1586")
    built, rock = build("--device", "HRX", "--pin", "hrx"), tmp_path / "sysroot/opt/rocm-therock"
    cache = cmake_cache(built)
    assert [cache[f"GGML_{name}"] for name in ("HRX", "VULKAN", "HIP")] == ["ON", "ON", "OFF"]
    assert cache["CMAKE_C_COMPILER"] == f"{rock}/bin/amdclang" and "IREE_ROCM_PATH" not in cache
    assert "return 1" in Path(cache["HRX_SOURCE_DIR"], "hrx.c").read_text()
    assert (built["commit"], built["runtime_commit"], built["gfx"]) == (pinned, paired, "gfx1151")
    assert (built["rocm_path"], built["compiler"], built["family"]) == (str(rock), "TheRock 7", "hrx")
    assert built["current_for"] == ["hrx", "vulkan", "cpu"] and "../runtime/libhrx.so" in built["hashes"]
    assert "likely, not confirmed" in built["stderr"]
    assert not build("--device", "hrx", "--pin", "hrx")["compiled"]

    newer = git(runtime, "rev-parse", "HEAD")
    other = build("--device", "hrx", "--pin", "hrx", "--runtime-commit", newer[:7])
    assert other["runtime_commit"] == newer and "not confirmed" not in other["stderr"]
    assert Path(built["binary"]).exists() and other["name"] != built["name"]


def test_the_hrx_next_recipe(fork, repin, build, tmp_path, monkeypatch):
    origin, pinned, runtime, paired = fork
    repin(
        "hrx-next",
        repository={"url": origin.as_uri(), "commit": pinned},
        runtime={"url": runtime.as_uri(), "commit": paired},
    )
    monkeypatch.delenv("CMAKE_PREFIX_PATH")  # It needs nothing of Vulkan's.
    monkeypatch.setenv("PATH", projects.path_without(tmp_path / "path", "ninja", "cmake"))
    rock = tmp_path / "sysroot/opt/rocm-therock"
    core = rock / "lib/python3.12/site-packages/_rocm_sdk_core"
    (core / "lib/llvm/amdgcn/bitcode").mkdir(parents=True)
    built = build("--device", "hrx", "--gfx", "gfx1151", "--jobs", "3")
    assert (built["pin"], built["family"], built["devices"]) == ("hrx-next", "hrx", ["hrx", "cpu"])
    assert (built["commit"], built["runtime_commit"]) == (pinned, paired)
    cache = cmake_cache(built)
    assert [cache[name] for name in ("GGML_VULKAN", "LLAMA_BUILD_UI")] == ["OFF", "OFF"]
    assert (cache["GGML_HRX_HIP_TARGETS"], cache["GGML_HRX_HIP_COMPILER"]) == (
        "gfx1151",
        f"{rock}/bin/amdclang++",
    )
    assert [name for name, value in cache.items() if "--rocm-device-lib-path" in value] == [
        "GGML_HRX_HIP_FLAGS"
    ]
    nested = Path(built["binary"]).parents[1] / "runtime"
    assert (nested / "rocm-variables").read_text() == f"{core} {core}\n"
    assert "-j 3" in (nested / "ninja-command").read_text()


def test_a_nested_project_gets_onebits_own_ninja_and_the_job_count(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", projects.path_without(tmp_path / "path", "ninja", "cmake", "make", "gmake"))
    monkeypatch.setenv("VULKAN_SDK", str(projects.vulkan_sdk(tmp_path / "sdk")))
    built = build("--device", "vulkan", "--source", projects.project(tmp_path / "tree"), "--jobs", "3")
    assert "-j 3" in (Path(built["binary"]).parents[1] / "shaders/ninja-command").read_text()


def test_cmake_options_make_another_engine_and_are_recorded(mirrored, build):
    built = build("--cmake", "EXTRA=ON", "--cmake=-DGGML_RPC:BOOL=OFF", "--cmake", "EXRTA=a b;$c")
    cache = cmake_cache(built)
    assert (cache["EXTRA"], cache["GGML_RPC"], cache["EXRTA"]) == ("ON", "OFF", "a b;$c")
    assert built["cmake"] == {"EXTRA": "ON", "GGML_RPC": "OFF", "EXRTA": "a b;$c"}
    assert built["cmake"].items() <= built["options"].items()
    assert "no option EXRTA" in built["stderr"] and "no option EXTRA" not in built["stderr"]
    assert build("--dry-run")["name"] == f"cpu-{built['commit'][:7]}" != built["name"]


def test_a_rebased_branch_is_reached_by_its_tag_and_the_full_id_is_then_demanded(fork, build, home):
    origin, pinned, _, _ = fork
    git(origin, "tag", f"patched-{pinned[:7]}")
    commit(origin, answering("rebased"), "--amend")
    built = build("--device", "vulkan", "--pin", "hrx")
    assert (answer_of(built["binary"]), built["commit"], built["runtime_commit"]) == ("pinned", pinned, None)
    assert pinned in (store.root() / "resolved.json").read_text()

    # As if the short id had meant another commit at first: the one that has it now must not pass.
    forget_builds(home)
    earlier = pinned[:7] + "0" * 33
    resolved = store.root() / "resolved.json"
    resolved.write_text(resolved.read_text().replace(pinned, earlier))
    assert f"no longer has {earlier}" in build("--device", "cpu", "--pin", "hrx", code=4)["error"]["message"]


def test_hrx_is_refused_where_it_cannot_work(fork, build, tmp_path, monkeypatch):
    plain = projects.project(tmp_path / "plain")
    for _ in range(2):
        assert "no hrx back end" in build("--device", "hrx", "--source", plain, code=4)["error"]["message"]
    assert str(tmp_path) in build("--device", "hrx", "--rocm-path", tmp_path, code=4)["error"]["message"]
    monkeypatch.setenv("ONEBIT_ENGINE_SOURCE", "mirror")
    assert "has no mirror" in build("--device", "hrx", code=4)["error"]["message"]
    projects.with_gpu(tmp_path / "sysroot", "0x7551")
    assert "not gfx1201" in build("--device", "hrx", code=3)["error"]["message"]


def test_the_hip_recipe(mirrored, build, tmp_path, monkeypatch):
    old = projects.rocm(tmp_path / "old", "6.2.4")
    message = build("--device", "hip", "--rocm-path", old, code=4)["error"]["message"]
    assert "found 6.2.4" in message and "gfx target" in message
    projects.with_gpu(tmp_path / "sysroot", "0x1586")
    bare = projects.rocm(tmp_path / "bare", libraries=())
    assert "hipblas, rocblas" in build("--device", "hip", "--rocm-path", bare, code=4)["error"]["message"]

    root = projects.rocm(tmp_path / "rocm 7", "7.0.1")
    monkeypatch.setenv("ROCM_PATH", str(old))  # Debian's clang fails with any value of it.
    built = build("--device", "rocm", "--rocm-path", root)
    cache = cmake_cache(built)
    assert cache["CMAKE_PREFIX_PATH"] == str(root)
    assert [cache[name] for name in ("GGML_HIP", "GPU_TARGETS", "GGML_CUDA_FORCE_MMQ")] == [
        "ON",
        "gfx1151",
        "ON",
    ]
    seen = (Path(built["binary"]).parents[1] / "seen").read_text()
    assert seen == f"HIPCXX={root}/llvm/bin/clang\nHIP_PATH={root}\n"
    cache = cmake_cache(build("--device", "hip", "--rocm-path", root, "--gfx", "gfx1201,gfx1100"))
    assert cache["GPU_TARGETS"] == "gfx1201;gfx1100" and "GGML_CUDA_FORCE_MMQ" not in cache


def test_the_best_device_needs_both_a_gpu_and_its_tools(tmp_path, monkeypatch):
    sdk = str(projects.vulkan_sdk(tmp_path / "sdk"))
    monkeypatch.setenv("VULKAN_SDK", sdk)
    assert best_buildable_device() == "cpu"
    projects.with_gpu(tmp_path / "sysroot", "0x744c")
    assert best_buildable_device() == "vulkan"
    monkeypatch.delenv("VULKAN_SDK")
    monkeypatch.setenv("ROCM_PATH", str(projects.rocm(tmp_path / "rocm")))
    assert best_buildable_device() == "hip"
    monkeypatch.setenv("ROCM_PATH", str(projects.rocm(tmp_path / "old", "5.7.0")))
    said = onebit("build", "--dry-run")
    assert "cpu-f5e6915" in said.stdout and "Radeon RX 7900" in said.stderr and "SPIRV-Headers" in said.stderr
