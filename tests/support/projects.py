"""A tiny stand-in for llama.cpp that real git and CMake can build, and stand-ins for the GPU toolchains."""

import os
import subprocess
from pathlib import Path

CMAKE = """\
cmake_minimum_required(VERSION 3.19)
project(standin C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
option(GGML_VULKAN "")
option(GGML_HIP "")
option(EXTRA "")
file(WRITE ${CMAKE_BINARY_DIR}/seen "HIPCXX=$ENV{HIPCXX}\\nHIP_PATH=$ENV{HIP_PATH}\\n")
if(GGML_HIP AND DEFINED ENV{ROCM_PATH})
  message(FATAL_ERROR "cannot find ROCm device library")
endif()
add_library(ggml SHARED answer.c)
add_executable(llama-server server.c)
target_link_libraries(llama-server ggml)
target_compile_definitions(llama-server PRIVATE COMMIT="${LLAMA_BUILD_COMMIT}")
add_executable(rpc-server server.c answer.c)
target_compile_definitions(rpc-server PRIVATE COMMIT="")
include(ExternalProject)
if(GGML_VULKAN)
  ExternalProject_Add(shaders SOURCE_DIR ${CMAKE_SOURCE_DIR}/shaders BINARY_DIR shaders INSTALL_COMMAND "")
  add_dependencies(ggml shaders)
endif()
if(EXISTS ${CMAKE_SOURCE_DIR}/gate.sh)
  add_custom_target(gate COMMAND sh ${CMAKE_SOURCE_DIR}/gate.sh DEPENDS ggml)
  add_dependencies(llama-server gate)
endif()
"""
# Vulkan's shader tool and hrx-system are projects of their own, configured and built during the outer build.
NESTED = """\
cmake_minimum_required(VERSION 3.19)
project(nested {languages})
add_custom_target(note ALL COMMAND sh ${{CMAKE_SOURCE_DIR}}/note.sh)
"""
# It notes how the Ninja that runs it was called, and what the environment says of ROCm.
NOTE = """\
pid=$PPID
until grep -q ninja /proc/$pid/comm; do pid=$(cut -d' ' -f4 /proc/$pid/stat); done
tr '\\0' ' ' < /proc/$pid/cmdline > ninja-command
echo "$ROCM_PATH $HIP_PATH" > rocm-variables
"""
HRX = """\
if(GGML_HRX)
  ExternalProject_Add(runtime SOURCE_DIR ${HRX_SOURCE_DIR} BINARY_DIR runtime INSTALL_COMMAND ""
    BUILD_BYPRODUCTS runtime/libhrx.so)
  add_dependencies(llama-server runtime)
  target_link_libraries(llama-server ${CMAKE_BINARY_DIR}/runtime/libhrx.so)
endif()
"""
RUNTIME = {
    "CMakeLists.txt": NESTED.format(languages="C") + "add_library(hrx SHARED hrx.c)\n",
    "note.sh": NOTE,
    "hrx.c": "int hrx(void) { return 1; }\n",
}
SERVER = """\
#include <stdio.h>
#include <string.h>
#include <unistd.h>
const char *answer(void);
int main(int count, char **words) {
  if (count > 1 && !strcmp(words[1], "--version")) printf("version: 1 (%s)\\n", COMMIT);
  else if (count > 1 && !strcmp(words[1], "--wait")) sleep(300);
  else if (count > 1) puts("--host --ctx-size\\nAvailable devices:\\n  (none)");
  else puts(answer());
  return 0;
}
"""
RPC_HEADER = "".join(
    f"#define RPC_PROTO_{part}_VERSION    {number}\n"
    for part, number in {"MAJOR": 3, "MINOR": 6, "PATCH": 1}.items()
)


def answering(text):
    return {"answer.c": f'const char *answer(void) {{ return "{text}"; }}\n'}


def write(folder: Path, files, mode=0o644) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(mode)
    return folder


def project(folder: Path, answer="one", hrx=False) -> Path:
    files = {"CMakeLists.txt": CMAKE + HRX * hrx, "server.c": SERVER, "ggml/include/ggml-rpc.h": RPC_HEADER}
    files |= {"shaders/CMakeLists.txt": NESTED.format(languages="NONE"), "shaders/note.sh": NOTE}
    return write(folder, files | answering(answer))


def answer_of(binary) -> str:
    return subprocess.run([binary], capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def git(folder: Path, *args) -> str:
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    command = ["git", "--git-dir", folder / ".git", "--work-tree", folder, *identity, *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()


def commit(folder: Path, files=None, *options) -> str:
    if not (write(folder, files or {}) / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "-m", "change", *options)
    return git(folder, "rev-parse", "HEAD")


def patch(path: Path, old: str, new: str) -> Path:
    lines = f"-{answering(old)['answer.c']}+{answering(new)['answer.c']}"
    path.write_text(f"diff --git a/answer.c b/answer.c\n--- a/answer.c\n+++ b/answer.c\n@@ -1 +1 @@\n{lines}")
    return path


def isolate(tmp_path: Path, monkeypatch) -> None:
    """Git can reach local folders only, pip no index, and the machine has no GPU and no Vulkan or ROCm."""
    for name in list(os.environ):
        if name.startswith(("GIT_", "CMAKE_", "VULKAN_", "ROCM_", "HIP_", "HSA_")):
            monkeypatch.delenv(name)
    (tmp_path / "sysroot").mkdir()
    monkeypatch.setenv("ONEBIT_SYSROOT", str(tmp_path / "sysroot"))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")


def with_gpu(sysroot: Path, pci_device: str) -> None:
    for node in ("card0", "renderD128"):
        write(sysroot / "sys/class/drm" / node / "device", {"vendor": "0x1002", "device": pci_device})
    write(sysroot / "dev", {"kfd": "", "dri/renderD128": ""})


def vulkan_sdk(folder: Path) -> Path:
    names = (
        "include/vulkan/vulkan.h",
        "lib/libvulkan.so",
        "share/cmake/SPIRV-Headers/SPIRV-HeadersConfig.cmake",
    )
    return write(folder, dict.fromkeys(names, "") | {"bin/glslc": "#!/bin/sh\necho shaderc 1\n"}, 0o755)


def rocm(folder: Path, version="6.4.1", libraries=("hipblas", "rocblas"), llvm="llvm/bin", lib="lib") -> Path:
    """Like the real hipconfig, this one believes ROCM_PATH."""
    cases = f'-l) echo "{folder}/{llvm}";; -R) echo "${{ROCM_PATH:-{folder}}}";; *) echo {version};;'
    hipconfig = f"#!/bin/sh\ncase $1 in {cases} esac\n"
    files = {f"{lib}/cmake/{name}/{name}-config.cmake": "" for name in libraries}
    return write(folder, files | {"bin/hipconfig": hipconfig, f"{llvm}/clang": "#!/bin/sh\n"}, 0o755)


def path_without(folder: Path, *programs: str) -> str:
    """A PATH with all of the system's programs but these."""
    folder.mkdir()
    for each in os.scandir("/usr/bin"):
        if not each.name.startswith(programs):
            (folder / each.name).symlink_to(each.path)
    return str(folder)


def therock(folder: Path) -> Path:
    compiler = '#!/bin/sh\n[ "$1" = --version ] && exec echo TheRock 7\nexec cc "$@"\n'
    return write(folder, {"bin/amdclang": compiler, "bin/amdclang++": compiler}, 0o755)
