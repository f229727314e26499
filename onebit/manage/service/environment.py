"""What a unit or a launcher entry must take from the shell to start the same server without it."""

import os
import pwd
from pathlib import Path

from onebit.config.secrets import holds_a_secret

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OWN_FOLDERS = ("ONEBIT_HOME", "ONEBIT_SYSROOT")
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS")
_XDG = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME")
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_ENGINE = ("GGML_", "HSA_", "HIP_", "ROCR_", "ROCM_", "ROCBLAS_", "IREE_", "AMD_", "RADV_")
_VULKAN = ("VK_", "MESA_VK_", "MESA_SHADER_")


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def steers_engine(name: str) -> bool:
    return name.startswith(_ENGINE + _VULKAN) and name.replace("_", "").isalnum() and not holds_a_secret(name)


def carried(other: pwd.struct_passwd | None = None) -> dict[str, str]:
    """The variables that say where things are, and those that steer the engine. Never a key.

    `other` is the account that will run onebit, when that is not the caller's.
    """
    given = {name: value for name, value in sorted(os.environ.items()) if value}
    home = Path.home()
    folders = {name: _absolute(given[name]) for name in _CACHES if name in given}
    folders |= {name: given[name] for name in _XDG if given.get(name, "").startswith("/")}
    if other and home != Path(other.pw_dir):
        folders = {name: path for name, path in folders.items() if not Path(path).is_relative_to(home)}
    if not other and str(home) != _registered_home():
        folders["HOME"] = str(home)
    return (
        {name: _absolute(given[name]) for name in _OWN_FOLDERS if name in given}
        | folders
        | {
            name: ":".join(_absolute(part) for part in given[name].split(":") if part)
            for name in _SEARCH_PATHS
            if name in given
        }
        | {name: value for name, value in sorted(os.environ.items()) if steers_engine(name)}
    )


def _registered_home() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return None
