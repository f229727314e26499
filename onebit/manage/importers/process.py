"""A running llama-server: its arguments, its folder and the variables that bear on it."""

import os
import re
from pathlib import Path

import psutil

from onebit.builds import probe
from onebit.engines.llama.planning.flag_table import parse_help
from onebit.errors import UsageError
from onebit.manage.importers.commands import LLAMA_SERVER
from onebit.manage.importers.entries import Contents, ImportEntry, UnreadableError

_BEARS_ON_THE_ENGINE = re.compile(
    r"(GGML|MTMD|LLAMA(?!_SERVER_(ROUTER|CHILD)|_APP_CMD)|HSA|HIP\w*|DEBUG_HIP|ROC\w*|AMD\w*|GPU|CUDA|HRX|IREE"
    r"|VK|RADV|ACO|MESA|G?OMP|KMP|OPENBLAS|MALLOC)_\w+|DRI_PRIME|LD_LIBRARY_PATH|LD_PRELOAD|HF_HOME|H\w+_HUB_CACHE"
)
_FIND_IT = "`pgrep llama-server` lists those that run."


def _is_same_file(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


def _back_ends(process: psutil.Process) -> str:
    """A binary that was built for a GPU runs on the CPU where it opens none."""
    opened = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
    if not any(path.startswith(("/dev/dri/", "/dev/kfd", "/dev/nvidia", "/dev/dxg")) for path in opened):
        return "cpu-only"
    libraries = " ".join(each.path for each in process.memory_maps())
    return " ".join(re.findall(r"/lib(?:ggml-|amd)?(vulkan|hip|hrx)", libraries))


def _entry(process: psutil.Process) -> ImportEntry:
    pid = process.pid
    # Root is refused too, since the import and the profile would run that user's binary.
    if process.uids().effective != os.geteuid():
        hint = "Run this command as that user, or import the script or unit that starts it."
        raise UsageError(f"Process {pid} belongs to the user {process.username()}.", hint)
    binary, arguments = process.exe(), process.cmdline()[1:]
    if os.path.basename(binary) == "llama" and arguments[:1] in (["serve"], ["server"]):
        binary, arguments = f"{binary}-server", arguments[1:]
    if not LLAMA_SERVER.fullmatch(os.path.basename(binary)):
        raise UsageError(f"Process {pid} is {process.name()}, and not llama-server.", _FIND_IT)
    # onebit gives each engine a socket that is named after its own process.
    if any(re.search(rf"/{each.pid}-\d+\.sock$", "".join(arguments[-1:])) for each in process.parents()):
        raise UsageError(
            f"onebit itself runs process {pid}.", "`onebit status` shows its model and settings."
        )

    def to_host(path: str) -> str:
        if os.path.exists(seen := f"/proc/{pid}/root{path}") and not _is_same_file(seen, path):
            raise UnreadableError(f"Its {path} is inside a container. Import the file that starts that.")
        return path

    environment = process.environ()
    env = {name: value for name, value in environment.items() if _BEARS_ON_THE_ENGINE.fullmatch(name)}
    entry = ImportEntry([], [binary, *arguments], Path(process.cwd()), env, to_host=to_host)
    entry.folder_is_a_guess, entry.binary_is_here = False, _is_same_file(binary, f"/proc/{pid}/exe")
    entry.build_clues = _back_ends(process)
    if router_port := environment.get("LLAMA_SERVER_ROUTER_PORT"):
        entry.command += ["--port", router_port]  # That is where its clients go.
    if not entry.binary_is_here:
        entry.note("llama_server", "Not kept: the binary has been replaced, or lies in a container.")
        return entry
    libraries_path = ":".join(
        entry.locate(each) for each in env.get("LD_LIBRARY_PATH", "").split(":") if each
    )
    help_text = probe.help_text(Path(binary), os.environ | {"LD_LIBRARY_PATH": libraries_path})
    entry.flag_table = parse_help(help_text)
    states_slots = {"-np", "--parallel", "LLAMA_ARG_N_PARALLEL"}.intersection([*arguments, *env])
    if not states_slots and re.search(r"--parallel .*default: -1", help_text):
        entry.command += ["-np", "4", "-kvu"]  # What llama-server makes of that default.
    return entry


def read(pid: int) -> Contents:
    try:
        entry = _entry(psutil.Process(pid))
    except (psutil.NoSuchProcess, FileNotFoundError, OverflowError):
        raise UsageError(f"There is no process {pid}.", _FIND_IT) from None
    except psutil.AccessDenied:
        raise UsageError(
            f"Process {pid} may not be read.", "Import the script or unit that starts it."
        ) from None
    return Contents("a running llama-server", [entry], has_the_public_address=True)
