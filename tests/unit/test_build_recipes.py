"""What a build would do and need, worked out without building."""

import platform
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.builds import packages
from onebit.builds.pins import all_pins
from onebit.builds.recipe import parse_cmake_options
from onebit.builds.rocm_search import find_rocm
from onebit.builds.steps import first_error
from onebit.errors import UsageError
from tests.support import machines, projects
from tests.support.planning import call, refusal, succeeds


@pytest.fixture(autouse=True)
def root(home, tmp_path, monkeypatch):
    projects.isolate(tmp_path, monkeypatch)
    return tmp_path / "sysroot"


@pytest.fixture
def system(root, monkeypatch):
    """Makes the machine one of a distribution, whose /usr/bin is all of PATH."""
    monkeypatch.setenv("PATH", str(root / "usr/bin"))

    def become(release):
        fields = dict(line.replace('"', "").split("=") for line in release.split("\n"))
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: fields)

    return become


def dry_run(*args):
    planned = succeeds("build", "--dry-run", *args)
    return planned | {"steps": "\n".join(planned["steps"])}


def test_a_dry_run_prints_the_steps_for_any_device_and_changes_nothing(home):
    hip = dry_run("--device", "ROCm", "--gfx", "GFX1151", "--jobs", "3")
    assert hip["name"] == "hip-f5e6915" and "llama-cpp-python==0.3.38" in hip["steps"]
    assert all(text in hip["steps"] for text in ("-DGGML_HIP=ON", "-DGPU_TARGETS=gfx1151", "-j 3"))
    hrx = dry_run("--device", "hrx", "--pin", "hrx")
    assert "acf9c74" in hrx["steps"] and "51b1739" in hrx["steps"] and "TheRock" in str(hrx["missing"])
    assert "IREE_ROCM_PATH" not in hrx["steps"] and list(home.iterdir()) == []


def test_hrx_is_built_from_the_pin_that_does_not_leak(root):
    machines.strix_halo(root)
    assert all_pins()["hrx-next"].repository.commit in dry_run("--device", "hrx")["steps"]
    (tools,) = [each for each in call("doctor")[1]["checks"] if each["name"] == "toolchain hrx"]
    assert "TheRock" in tools["detail"] and "Vulkan" not in tools["detail"]


def test_hrx_next_is_pinned_by_full_ids_and_needs_no_device_named(root):
    pin = all_pins()["hrx-next"]
    assert len(pin.repository.commit) == len(pin.runtime.commit) == 40
    projects.therock(root / "opt/rocm-therock")
    planned = dry_run("--pin", "hrx-next")
    assert (planned["name"], planned["missing"]) == ("hrx-8ee20a0", [])
    assert pin.runtime.commit in planned["steps"] and "HIP_TARGETS=gfx1100;gfx1151" in planned["steps"]


@pytest.mark.parametrize(
    ("override", "target"), [("11.0.0", "gfx1100"), ("9.0.10", "gfx1151"), ("", "gfx1151")]
)
def test_hip_is_built_for_the_chip_that_rocm_is_told_to_see_if_that_suits(
    root, monkeypatch, override, target
):
    projects.with_gpu(root, "0x1586")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
    assert f"-DGPU_TARGETS={target} " in dry_run("--device", "hip")["steps"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--device", "cuda"], "one of"),
        (["--pin", "upstrem"], "Did you mean upstream"),
        (["--pin", "upstream", "--device", "hrx"], "--pin hrx"),
        (["--pin", "hrx-next", "--device", "vulkan"], "--device hrx"),
        (["--pin", "hrx", "--source", "."], "Give one of them"),
        (["--git", "x"], "go together"),
        (["--git", "x", "--commit", "main"], "not a commit id"),
        (["--git=--upload-pack=x", "--commit", "abcdef0"], "URL or folder"),
        (["--source", "/nowhere"], "no CMakeLists.txt"),
        (["--patch", "/nowhere"], "Cannot read the patch"),
        (["--name", "../x"], "cannot be the name"),
        (["--family", "halo"], "strix-halo"),
        (["--gfx", "gfx1151"], "--device hip or hrx"),
        (["--device", "hip", "--gfx", "1151"], "such as gfx1151"),
        (["--jobs", "0"], "--jobs"),
        (["--cmake", "GGML_NATIVE"], "NAME=VALUE"),
        (["--cmake", "=ON"], "NAME=VALUE"),
        (["--cmake", "A=one\ntwo"], "NAME=VALUE"),
        (["--cmake", "GGML_HIP=on"], "--device hip"),
        (["--device", "vulkan", "--cmake", "GGML_VULKAN=0"], "no vulkan back end"),
        (["--device", "hip", "--cmake", "AMDGPU_TARGETS=gfx1100"], "--gfx"),
        (["--device", "hrx", "--cmake", "IREE_ROCM_PATH=/opt/rocm"], "--rocm-path"),
    ],
)
def test_bad_options_are_refused_before_any_work(home, args, said):
    assert said in refusal(2, *args, command="build")
    assert list(home.iterdir()) == []


def test_a_cmake_option_that_drops_vulkan_drops_what_it_needs():
    old_pin = ("--device", "hrx", "--pin", "hrx")
    assert "Vulkan" in str(dry_run(*old_pin)["missing"])
    assert "Vulkan" not in str(dry_run(*old_pin, "--cmake", "GGML_VULKAN=off")["missing"])


@given(
    st.lists(st.sampled_from(["-D", "A", "é", ":BOOL", "=", " ", "~/", ";", "\0", "GGML_HIP", "1"])).map(
        "".join
    )
)
def test_any_cmake_option_is_refused_or_means_the_same_when_read_again(text):
    try:
        options = parse_cmake_options([text], "cpu")
    except UsageError:
        return
    assert parse_cmake_options([f"-D{name}={value}" for name, value in options.items()], "cpu") == options


DEBIAN = {"llvm": "lib/llvm-21/bin", "lib": "lib/x86_64-linux-gnu"}
FEDORA = {"llvm": "lib64/rocm/llvm/bin", "lib": "lib64"}
AMD = {"llvm": "lib/llvm/bin"}
WHEELS = "opt/rocm-therock/lib/python3.12/site-packages"


@pytest.mark.parametrize(
    ("release", "place", "layout", "fix"),
    [
        ("ID=debian", "usr", DEBIAN, "sudo apt-get install libhipblas-dev librocblas-dev"),
        ("ID=ubuntu\nID_LIKE=debian", "usr", DEBIAN, "sudo apt-get install libhipblas-dev librocblas-dev"),
        ("ID=fedora", "usr", FEDORA, "sudo dnf install hipblas-devel rocblas-devel"),
        ("ID=cachyos\nID_LIKE=arch", "opt/rocm", AMD, "sudo pacman -S hipblas rocblas"),
        ("ID=ubuntu", "opt/rocm", AMD, "sudo apt-get install hipblas-dev rocblas-dev"),
        (
            'ID="rocky"\nID_LIKE="rhel fedora"',
            "opt/rocm-6.4.1",
            AMD,
            "sudo dnf install hipblas-devel rocblas-devel",
        ),
        ("ID=ubuntu", "opt/rocm/core-10.1", AMD, "sudo apt-get install amdrocm-core-sdk10.1"),
        ("ID=debian", f"{WHEELS}/_rocm_sdk_devel", AMD, "device-TARGET. Then run `rocm-sdk init`."),
    ],
)
def test_rocm_is_found_in_each_packagers_layout_and_hints_use_its_names(
    root, system, release, place, layout, fix
):
    system(release)
    projects.rocm(root / place, libraries=(), **layout)
    [hint] = packages.fixes(find_rocm(None))
    assert hint.endswith(fix)
    projects.rocm(root / place, **layout)
    found = find_rocm(None)
    assert (found.root, found.compiler) == (root / place, f"{root / place}/{layout['llvm']}/clang")


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ("ID=linuxmint\nID_LIKE=ubuntu", "sudo apt-get install hipcc libhipblas-dev librocblas-dev"),
        ("ID=fedora", "sudo dnf install rocm-hip-devel hipblas-devel rocblas-devel"),
        ("ID=arch", "sudo pacman -S rocm-hip-sdk"),
    ],
)
def test_without_rocm_the_hint_names_the_distributions_packages(system, release, command):
    system(release)
    [missing] = find_rocm(None)
    assert command in missing.fix


def test_an_old_or_partial_rocm_does_not_hide_a_whole_one(root, system, monkeypatch):
    system("ID=ubuntu")
    projects.rocm(root / "usr", "5.7.1", **DEBIAN)
    assert "found 5.7.1" in find_rocm(None)[0].name
    projects.rocm(root / WHEELS / "_rocm_sdk_core", libraries=(), **AMD)
    devel = projects.rocm(root / WHEELS / "_rocm_sdk_devel", **AMD)
    (devel / "lib/llvm/amdgcn/bitcode").mkdir(parents=True)
    monkeypatch.setenv("ROCM_PATH", "/opt/gone")
    for named in (None, root / "opt/rocm-therock"):
        found = find_rocm(named)
        assert (found.root, found.device_libraries) == (devel, devel / "lib/llvm/amdgcn/bitcode")
    shutil.rmtree(root / "opt")
    for version in ("6.4.1", "10.0.0", "7.2.0"):
        projects.rocm(root / f"opt/rocm-{version}", version)
    assert find_rocm(None).version == "10.0.0"


def test_doctor_names_vulkans_packages_in_one_command_even_without_a_gpu(system):
    system("ID=debian")
    checks = {each["name"]: each for each in call("doctor")[1]["checks"]}
    command = "sudo apt-get install git gcc g++ glslc libvulkan-dev spirv-headers"
    assert (checks["toolchain vulkan"]["result"], checks["toolchain vulkan"]["fix"]) == ("skip", command)


def test_the_line_that_matters_is_the_cause_and_not_its_echo():
    echo = ["[3/9] Building error.cpp.o", "FAILED: a.o", "c++ -Werror=format -c a.cpp"]
    killed = "c++: fatal error: Killed signal terminated program cc1plus"
    shader = "shaderc: internal error: failed to optimize: Invalid capability operand: 5447"
    for cause in (killed, shader, "a.cpp:3:1: error: expected ';'"):
        assert first_error([*echo, cause, "ninja: build stopped: subcommand failed."]) == cause
    assert first_error(echo) == "FAILED: a.o"
