"""The engine's working memory: its compute buffers, and what the process and a GPU's driver take.

A buffer is reused along the graph, so its size is that of the widest step. The factors are fitted to the
pinned engine, on the CPU and on Vulkan. `python -m scripts.check_memory` measures them again.
"""

from dataclasses import dataclass

from onebit.config.values import GIB, MIB
from onebit.models.facts import ModelFacts
from onebit.plan.kv_cache import F32, ContextParams, state_bytes

PIPELINE_COPIES = 4
"""When whole layers are split over local GPUs, the engine keeps this many copies of each input."""
PROGRAM = 32 * MIB
_KERNELS = 128 * MIB
_USUAL_HEAD = 128
_LARGEST_GPU_TENSOR = 4 * GIB


@dataclass(frozen=True)
class ComputeBuffers:
    work: int
    """On each device that computes layers."""
    mask: int
    """Attention's, on each device and on the host."""
    embeddings: int
    """Those of one micro-batch, as it passes from one device to the next."""
    logits: int
    """Where the output layer is."""
    results: int
    """The host's copy of the logits, and what the samplers make of them."""
    scores: int
    """Of `work`: every token against every cell, which only flash attention avoids."""

    def on_device(self, *, has_output: bool, copies: int = 1) -> int:
        further_inputs = (copies - 1) * (self.mask + 3 * self.embeddings)
        return max(self.work, self.logits if has_output else 0) + self.mask + further_inputs

    def staged_on_host(self, copies: int = 1) -> int:
        """For a model on GPUs. Scores that are too large for a GPU's buffer are computed on the CPU."""
        too_large = self.work if self.scores >= _LARGEST_GPU_TENSOR else 0
        return (self.mask + 4 * self.embeddings) * copies + too_large


def _widest_step(model: ModelFacts) -> int:
    """In numbers for each token, with the residual stream that lives alongside."""
    width = model.number("embedding_length")
    expert = model.number("expert_feed_forward_length") or model.number("feed_forward_length")
    steps = (
        3 * model.number("feed_forward_length"),
        model.number("expert_used_count") * max(3 * expert, expert + 2 * width),
        4 * model.number("attention.head_count") * model.number("attention.key_length"),
        6 * model.number("ssm.inner_size"),
    )
    per_layer_inputs = 2 * model.layers * model.number("embedding_length_per_layer_input")
    return max(steps) + (5 + 2 * model.number("hyper_connection.count")) * width + per_layer_inputs


def compute_buffers(model: ModelFacts, context: ContextParams) -> ComputeBuffers:
    tokens, cells = min(context.ubatch, context.cells * context.streams), context.cells
    heads = model.number("attention.head_count")
    scores = 0 if context.flash_attention else tokens * cells * (heads + 1) * F32
    work = tokens * _widest_step(model) * F32 + scores + state_bytes(model) * context.slots
    if model.number("attention.indexer.key_length"):
        work += tokens * cells * F32 * min(context.streams, 2)
    window = model.number("attention.sliding_window")
    window_cells = cells if context.swa_full else min(window * context.slots + tokens, cells)
    embeddings = tokens * model.number("embedding_length") * F32
    outputs = min(context.outputs, tokens)
    # Each slot's sampler has three numbers for each word, and works on a copy of the logits.
    sampled_rows = 4 * context.slots if outputs else 0
    return ComputeBuffers(
        work=work + MIB,
        mask=tokens * (cells + (window_cells if window else 0)) * (2 if context.flash_attention else F32),
        embeddings=embeddings,
        logits=outputs * model.vocabulary_size * F32 + 4 * embeddings,
        results=(outputs + sampled_rows) * model.vocabulary_size * F32,
        scores=scores,
    )


def bookkeeping_bytes(model: ModelFacts, context: ContextParams) -> int:
    """On the host, for each model: its vocabulary, and a record of each cell of its cache."""
    return 480 * model.vocabulary_size + 128 * context.cells * context.streams


def driver_bytes_on_host(model: ModelFacts) -> int:
    """It is largest at the first start, while it compiles the kernels. Latent attention's are the largest."""
    return (480 if model.mla else 336) * MIB


def driver_bytes(model: ModelFacts, buffers: ComputeBuffers) -> int:
    """On each GPU, what the engine does not report: kernels, and their scratch space. Wide heads need more."""
    wide_heads = model.number("attention.key_length") > _USUAL_HEAD
    return _KERNELS * (2 if wide_heads else 1) + (buffers.work - buffers.scores) // 4
