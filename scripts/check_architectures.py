"""Compare the planner's caches with the pinned engine's, for every architecture that the engine can make up.

    python -m scripts.check_architectures

It compiles the pinned tree's test-llama-archs, which writes a tiny model of each architecture, and asks
llama-fit-params what each keeps. Run it after a change of pin, and bring onebit/plan/architectures.py up to date.
It fails if an architecture that is listed as known differs.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from onebit.config.values import MIB
from onebit.models.facts import read_model
from onebit.plan import architectures, kv_cache
from scripts import testbed

# Many slots make a tiny state show among figures in whole MiB, and a long context does the same for a window.
CONTEXTS = (
    kv_cache.ContextParams(slots=256, total=256 * 512),
    kv_cache.ContextParams(slots=16, total=16 * 65536),
)


def compiled(source: Path, binaries: Path, folder: Path) -> Path:
    """Compiles a program against the libraries of an engine that onebit has built."""
    build, tree, program = binaries.parent, binaries.parent.parent / "src", folder / source.stem
    includes = [f"-I{tree / each}" for each in ("common", "include", "ggml/include", "vendor")]
    libraries = [f"-l{name}" for name in ("llama-common", "llama", "ggml", "ggml-base")]
    inputs = [tree / source, build / "common/libllama-common-base.a", f"-L{binaries}", *libraries]
    command = ["c++", "-std=c++17", "-w", *includes, *inputs, f"-Wl,-rpath,{binaries}", "-o", program]
    subprocess.run(command, check=True, timeout=600)
    return program


def write_models(binaries: Path, folder: Path) -> None:
    writer = compiled(Path("tests/test-llama-archs.cpp"), binaries, folder)
    subprocess.run([writer, "--seed", "1", "--out", folder], check=True, capture_output=True, timeout=600)


def engine_mib(binaries: Path, model: Path, context: kv_cache.ContextParams) -> int | None:
    sizes = ["-np", str(context.slots), "-c", str(context.total), "-fa", "on"]
    command = [binaries / "llama-fit-params", "-m", model, "--fit-print", "on", *sizes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return None if done.returncode else int(done.stdout.split()[-2])


def differences(binaries: Path, path: Path) -> list[str]:
    model, found, compared = read_model(path), [], False
    for context in CONTEXTS:
        layers = [
            kv_cache.layer_cache(model, at).memory(context) for at in range(kv_cache.trunk_layers(model))
        ]
        ours = sum(each.kv + each.state for each in layers) // MIB
        theirs = engine_mib(binaries, path, context)
        if theirs is not None:
            compared = True
            if ours < theirs - 1 or ours > theirs * 1.01 + 1:
                found.append(f"{ours} MiB against {theirs}")
    return found if compared else ["the engine did not load it"]


def check(binaries: Path, folder: Path) -> int:
    results: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*.gguf")):
        results.setdefault(read_model(path).architecture, []).extend(differences(binaries, path))
    for name, found in results.items():
        if found:
            print(f"{name} ({'KNOWN' if name in architectures.KNOWN else 'unknown'}): {'; '.join(found)}")
    agreeing = {name for name, found in results.items() if not found}
    print(
        f"{len(agreeing)} of {len(results)} agree. Not yet listed:", *sorted(agreeing - architectures.KNOWN)
    )
    return int(bool((results.keys() - agreeing) & architectures.KNOWN))


def main() -> int:
    binaries = testbed.pinned_engine().parent
    with tempfile.TemporaryDirectory() as folder:
        write_models(binaries, Path(folder))
        return check(binaries, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
