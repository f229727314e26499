"""Why an engine failed, told from its output."""

import re
import signal
from collections.abc import Iterable

from onebit.engines.faults import KILLED, Failure, Sign, first_match, how_it_ended

_NEWER = "Use a newer engine: see `onebit engine list` and `onebit build`."
_NO_GPU = (
    r"failed to initialize ROCm|no ROCm-capable device|ggml_vulkan: No devices found|no usable GPU found"
    r"|invalid device: |Tensile host: No devices found|ErrorIncompatibleDriver|Vulkan 1\.2 required"
)


# The lines are those of llama.cpp, ggml, ROCm's HIP and HSA runtimes, rocBLAS, and Mesa's Vulkan driver.
# Earlier signs win: a lost GPU also fails the load that was under way.
_SIGNS = (
    Sign(
        "device-lost",
        (
            r"device lost on|ErrorDeviceLost|DeviceLostError|VK_ERROR_DEVICE_LOST",
            r"Not enough memory for command submission|The CS has been (cancelled|rejected)",
        ),
        "The GPU was lost",
        "See `dmesg`. If it recurs, lower --ubatch-size or the context.",
        retryable=True,
    ),
    Sign(
        "wrong-gfx",
        (
            r"no kernel image is available|invalid device function|device kernel image is invalid",
            r"hipErrorNoBinaryForGpu|No compatible code objects found|has no device code compatible with",
            r"HSA_STATUS_ERROR_INVALID_(ISA|CODE_OBJECT)\b|no gfx\w+ code object",
        ),
        "The engine was built for another GPU",
        "Build it again with `onebit build --gfx TARGET`, and check HSA_OVERRIDE_GFX_VERSION.",
    ),
    Sign(
        "wrong-gfx",
        (r"rocBLAS error: (Cannot read .*TensileLibrary|No Tensile solution found)",),
        "This ROCm's rocBLAS has no kernels for the GPU",
        "Install a ROCm that supports it and run `onebit build` again, or use --device vulkan.",
    ),
    Sign(
        "gpu-fault",
        (
            r"Memory access fault by GPU|HW Exception by GPU|GPU Hang|AMDGPU hardware exception",
            r"HSA_STATUS_ERROR_(MEMORY_FAULT|EXCEPTION|MEMORY_APERTURE_VIOLATION|ILLEGAL_INSTRUCTION|FATAL)",
            r"an illegal memory access was encountered|unspecified launch failure|radv: GPU(VM fault| hang)",
        ),
        "The GPU faulted",
        "See `dmesg`. If it recurs, try --device vulkan.",
        retryable=True,
    ),
    Sign(
        "out-of-memory",
        (
            r"ErrorOutOf(Device|Host)Memory|out of memory|failed to allocate \w+ buffer|std::bad_alloc",
            r"HSA_STATUS_ERROR_OUT_OF_RESOURCES|BLAS_STATUS_ALLOC_FAILED|Device memory allocation of size",
        ),
        "The engine ran out of memory",
        "Close other users of the GPU, or lower the context, --parallel or --ubatch-size.",
        retryable=True,
    ),
    Sign(
        "bad-projector",
        (r"failed to load multimodal model",),
        "The engine cannot load the projector",
        "--mmproj none serves text only. For images, use a newer engine, or this model's own projector.",
        load_only=True,
    ),
    Sign(
        "bad-adapter",
        (r"failed to (load|apply) lora adapter",),
        "The engine cannot load a LoRA adapter",
        "Check the file given with --lora, and that it was made for this model.",
        load_only=True,
    ),
    Sign(
        "bad-adapter",
        (r"failed to load control vector|no valid control vector",),
        "The engine cannot load a control vector",
        "Check the file given with --control-vector, and that it was made for this model.",
        load_only=True,
    ),
    Sign(
        "engine-too-old",
        (
            r"unknown model architecture|error: invalid argument|wrong number of tensors",
            r"unknown pre-tokenizer type|unknown tokenizer|has invalid ggml type",
        ),
        "The engine does not know this model or flag",
        _NEWER,
    ),
    Sign(
        "bad-draft",
        (r"failed to load draft model|failed to create MTP context",),
        "The engine cannot load the draft",
        "--spec none serves without it. Otherwise use a draft that was made for this model.",
        load_only=True,
    ),
    Sign(
        "bad-draft",
        (r"layer input tensor is null",),
        "The engine cannot run this kind of draft with this architecture",
        "Use --draft none with --spec ngram-mod, or --spec none.",
    ),
    Sign(
        "bad-template",
        (r"chat template parsing error",),
        "The engine cannot read the chat template",
        "Give another, as in `-- --chat-template chatml` or `-- --chat-template-file FILE`.",
        load_only=True,
    ),
    Sign(
        "rpc-version",
        (r"RPC server version mismatch",),
        "A worker speaks another RPC protocol",
        "Build the worker's engine from the same pin.",
    ),
    Sign(
        "worker-lost",
        (r"Remote RPC server crashed|Failed to connect to \S+:\d+",),
        "A worker was lost",
        "Start `onebit worker` there again.",
        retryable=True,
    ),
    Sign("no-gpu", (_NO_GPU,), "The engine found no GPU", "Run `onebit doctor`.", retryable=True),
    Sign(
        "bad-argument",
        (r"error while handling (argument|environment)",),
        "The engine rejected an argument",
        "See `onebit plan` for where it comes from.",
    ),
    Sign(
        "missing-library",
        (r"error while loading shared libraries|symbol lookup error|version `\w+_[\d.]+' not found",),
        "The engine lacks a library",
        "Build it again with `onebit build`.",
    ),
    Sign(
        "port-taken",
        (r"Failed to create server socket",),
        "The port is taken",
        "Pick another with --port.",
        retryable=True,
    ),
)
_ABORT = r"GGML_ASSERT|GGML_ABORT|[Aa]ssertion|what\(\):|ROCm error: "
# The engine goes on after these, so they are never why it stopped.
_HARMLESS = re.compile(rf"{_NO_GPU}|^[\d.]+ [DIW] |warning|failed to get memory usage|exiting due to")
# It takes ordinary RAM instead, though the line may say "out of memory".
_NOT_PINNED = re.compile(r"(?i)failed to (allocate|register) .*pinned memory")


def _first_error(lines: list[str]) -> str | None:
    """Later errors follow from the first, and say less."""
    return first_match(r"(?i)^[\d.]+ E |error|failed", (line for line in lines if not _HARMLESS.search(line)))


def _without_idle_backends(lines: list[str]) -> list[str]:
    """An engine that begins to load has found its device. Earlier complaints are about its other back ends."""
    loading = next((at for at, line in enumerate(lines) if "loading model '" in line), 0)
    return [line for at, line in enumerate(lines) if at >= loading or not re.search(_NO_GPU, line)]


def failure_in_log(lines: Iterable[str], on_gpu: bool = True, served: bool = False) -> Failure | None:
    """A GPU build that runs on the CPU says that it finds no GPU, and that is no fault."""
    lines = list(lines)
    for sign in _SIGNS:
        if (sign.cause == "no-gpu" and not on_gpu) or (sign.load_only and served):
            continue
        if line := first_match("|".join(sign.patterns), lines):
            reason = _first_error(lines) if sign.load_only else None
            return Failure(sign.cause, sign.message, sign.hint, reason or line, sign.retryable)
    return None


def from_exit(status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure:
    lines = _without_idle_backends([line for line in lines if not _NOT_PINNED.search(line)])
    if status == -signal.SIGKILL:
        return KILLED
    if known := failure_in_log(lines, on_gpu, served):
        return known
    if status == -signal.SIGILL and not served:
        message = "The engine uses instructions that this processor lacks"
        return Failure("wrong-cpu", message, "Build it on this machine with `onebit build`.", retryable=False)
    line = first_match(_ABORT, lines) or first_match("terminate called", lines)
    how = how_it_ended(status)
    if served:
        return Failure("crash", f"The engine {how}", "If it recurs, try `onebit verify`.", line)
    line = line or _first_error(lines) or (lines[-1][:400] if lines else None)
    hint = "Check the files and flags that `onebit plan` shows, or run `onebit doctor`."
    return Failure("load-failed", f"The engine {how} while loading", hint, line, retryable=False)
