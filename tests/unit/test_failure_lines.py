"""Telling why an engine failed, or sees no GPU, from lines that engines, ROCm and Vulkan drivers print."""

import signal
from pathlib import Path

import pytest

from onebit.builds import probe
from onebit.engines.llama import failures

ABORT = "/src/ggml/src/ggml-cuda/ggml-cuda.cu:119: ROCm error"
NO_ROCM_DEVICE = "0.00.1 E ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected"


@pytest.mark.parametrize(
    ("line", "cause", "exit_code"),
    [
        ("ROCm error: invalid device function", "wrong-gfx", 4),
        ("ROCm error: no kernel image is available for execution on the device", "wrong-gfx", 4),
        ("hipErrorNoBinaryForGpu: Unable to find code object for all current devices!", "wrong-gfx", 4),
        (
            "a.cuh:4: ERROR: HIP kernel mul_mat_q has no device code compatible with HIP arch 1300.",
            "wrong-gfx",
            4,
        ),
        (
            "rocBLAS error: Cannot read /lib/TensileLibrary.dat: No such file for GPU arch : gfx1032",
            "wrong-gfx",
            4,
        ),
        ("HW Exception by GPU node-1 (Agent handle: 0x55) reason :GPU Hang", "gpu-fault", 5),
        ("Memory access fault by GPU node-1 (Agent handle: 0x55) on address 0x7f.", "gpu-fault", 5),
        (
            "Queue 0x7f aborting with error : HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: The agent",
            "gpu-fault",
            5,
        ),
        ("ROCm error: an illegal memory access was encountered", "gpu-fault", 5),
        ("ROCm error: unspecified launch failure", "gpu-fault", 5),
        ("radv: GPUVM fault detected at address 0x80018096f000.", "gpu-fault", 5),
        ("ggml_vulkan: device lost on Vulkan0", "device-lost", 5),
        ("radv/amdgpu: The CS has been cancelled because the context is lost.", "device-lost", 5),
        ("radv/amdgpu: Not enough memory for command submission.", "device-lost", 5),
        (
            "Queue 0x7f Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime",
            "out-of-memory",
            5,
        ),
        ("ROCm error: CUBLAS_STATUS_ALLOC_FAILED", "out-of-memory", 5),
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "out-of-memory", 5),
        ("rocBLAS error: Could not initialize Tensile host: No devices found", "no-gpu", 5),
        ("llama-server: libc.so.6: version `GLIBC_2.38' not found", "missing-library", 4),
        ('GGML_ASSERT(src != nullptr && "layer input tensor is null") failed', "bad-draft", 4),
        ("wrong number of tensors; expected 81, got 58", "engine-too-old", 4),
    ],
)
def test_a_line_during_the_load_gives_the_cause_and_whether_a_unit_tries_again(line, cause, exit_code):
    # Loading the projector fails too, but only in consequence.
    later = ["0.01.3 E srv load_model: failed to load multimodal model, 'p.gguf'"] if exit_code == 5 else []
    lines = [line, ABORT, *(later if cause != "no-gpu" else [])]
    failure = failures.from_exit(-signal.SIGABRT, lines, served=False, on_gpu=True)
    assert (failure.cause, failure.line) == (cause, line)
    assert failure.as_error(Path("log")).exit_code == exit_code


def test_an_unknown_failure_shows_the_first_error_that_is_not_harmless():
    first = "0.00.3 E llama_model_load: tensor 'output.weight' has wrong shape"
    lines = [
        NO_ROCM_DEVICE,
        "0.00.2 W failed to mlock",
        first,
        "0.00.4 E srv: failed to load model, 'm.gguf'",
    ]
    failure = failures.from_exit(1, lines, served=False, on_gpu=False)
    assert (failure.cause, failure.line) == ("load-failed", first)


@pytest.mark.parametrize(
    "survived",
    [
        NO_ROCM_DEVICE,
        "ggml_vulkan: No devices found.",
        "ggml_vulkan: Failed to allocate pinned memory (vk::Device::allocateMemory: ErrorOutOfHostMemory)",
        "ggml_cuda_host_malloc: failed to allocate 512.00 MiB of pinned memory: out of memory",
    ],
)
@pytest.mark.parametrize(("served", "cause"), [(False, "load-failed"), (True, "crash")])
def test_a_complaint_that_the_engine_survived_is_not_blamed_for_its_end(survived, served, cause):
    lines = [
        survived,
        "0.00.2 I srv load_model: loading model 'm.gguf'",
        "x.cpp:9: GGML_ASSERT(n > 0) failed",
    ]
    failure = failures.from_exit(-signal.SIGABRT, lines, served=served, on_gpu=True)
    assert (failure.cause, failure.line) == (cause, lines[2])


def test_a_file_that_failed_to_load_is_not_blamed_for_a_later_crash():
    lines = ["0.00.3 E failed to create MTP context", "x.cpp:9: GGML_ASSERT(n > 0) failed"]
    failure = failures.from_exit(-signal.SIGABRT, lines, served=True, on_gpu=False)
    assert (failure.cause, failure.line, failure.retryable) == ("crash", lines[1], True)


def test_an_illegal_instruction_at_the_start_means_another_processor():
    assert failures.from_exit(-signal.SIGILL, [], served=False, on_gpu=False).cause == "wrong-cpu"


def test_the_reason_for_no_gpu_is_that_of_the_back_end_in_question():
    loader = "[Vulkan Loader] ERROR | DRIVER: vkCreateInstance: Found no drivers!"
    output = f"{NO_ROCM_DEVICE}\n{loader}\nAvailable devices:\n  (none)\n"
    assert probe.complaint_in(output, "hip") == NO_ROCM_DEVICE.removeprefix("0.00.1 E ")
    assert probe.complaint_in(output, "vulkan") == loader
    assert probe.complaint_in(output, "hrx") is None
