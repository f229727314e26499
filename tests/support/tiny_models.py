"""Tiny models with random weights, which the pinned engine really loads. Each is written once, into the testbed.

They answer with plain words that depend on the whole prompt, and never stop before `max_tokens`.
"""

import hashlib
import shutil
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from onebit.config.files import locked
from scripts import random_model, shapes, testbed
from scripts.shapes import _attention, _ffn, _keys, _norms, _whole

_SMALL_VOCABULARY = 4096
_CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_MARKER_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_CONTROL, _USER_DEFINED = 3, 4


@dataclass(frozen=True)
class Sizes:
    layers: int = 4
    width: int = 64
    ffn: int = 128
    heads: int = 2
    kv_heads: int = 1
    head: int = 32
    context: int = 131072
    window: int = 128
    """Of the sliding-window layers, which are three in every four."""
    experts: int = 4
    state: int = 32
    """The side of each head's state in the hybrid's recurrent layers, which are three in every four."""


def common_keys(sizes):
    keys = _keys(sizes.width, sizes.ffn, sizes.heads, sizes.kv_heads, sizes.head, vocabulary=0)
    return keys | {"context_length": sizes.context}


def attention(sizes, gated=False):
    return _attention(sizes.width, sizes.heads, sizes.kv_heads, sizes.head, gated)


def plain_layer(sizes):
    return [*_norms(sizes.width, "attn", "ffn"), *attention(sizes), *_ffn(sizes.width, sizes.ffn)]


def _experts(sizes):
    keys = {"expert_count": sizes.experts, "expert_used_count": 2, "expert_feed_forward_length": sizes.ffn}
    router = ("ffn_gate_inp", (sizes.width, sizes.experts))
    return keys, [router, *_ffn(sizes.width, sizes.ffn, "_exps", sizes.experts)]


def plain(sizes):
    return _whole("qwen3", common_keys(sizes), [plain_layer(sizes)] * sizes.layers, tied=False)


def sliding_window(sizes):
    layer = [*plain_layer(sizes), *_norms(sizes.width, "post_attention", "post_ffw")]
    keys = {
        "attention.sliding_window": sizes.window,
        "attention.sliding_window_pattern": [at % 4 != 3 for at in range(sizes.layers)],
    }
    return _whole("gemma3", common_keys(sizes) | keys, [layer] * sizes.layers, tied=False)


def moe(sizes):
    keys, experts = _experts(sizes)
    layer = [*_norms(sizes.width, "attn", "ffn"), *attention(sizes), *experts]
    return _whole("qwen3moe", common_keys(sizes) | keys, [layer] * sizes.layers, tied=False)


def mla(sizes):
    width, heads, head = sizes.width, sizes.heads, sizes.head
    rank, rope = 2 * head, 32
    latent = [
        *_norms(width, "attn", "ffn"),
        *_norms(rank, "attn_q_a", "attn_kv_a"),
        ("attn_q_a", (width, rank)),
        ("attn_q_b", (rank, heads * (head + rope))),
        ("attn_kv_a_mqa", (width, rank + rope)),
        ("attn_k_b", (head, rank, heads)),
        ("attn_v_b", (rank, head, heads)),
        ("attn_output", (heads * head, width)),
    ]
    keys, experts = _experts(sizes)
    keys |= {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rope,
        "attention.value_length": rank,
        "attention.q_lora_rank": rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": head + rope,
        "attention.value_length_mla": head,
        "rope.dimension_count": rope,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
    }
    sparse = latent + experts + _ffn(width, sizes.ffn, "_shexp")
    layers = [latent + _ffn(width, sizes.ffn), *[sparse] * (sizes.layers - 1)]
    return _whole("deepseek2", common_keys(sizes) | keys, layers, tied=False)


def hybrid(sizes):
    width, heads, inner = sizes.width, sizes.heads, sizes.heads * sizes.state
    shared = [*_norms(width, "attn", "post_attention"), *_ffn(width, sizes.ffn)]
    recurrent = [
        ("attn_qkv", (width, 3 * inner)),
        ("attn_gate", (width, inner)),
        ("ssm_conv1d", (4, 3 * inner)),
        ("ssm_dt.bias", (heads,)),
        ("ssm_a", (heads,)),
        ("ssm_beta", (width, heads)),
        ("ssm_alpha", (width, heads)),
        ("ssm_norm", (sizes.state,)),
        ("ssm_out", (inner, width)),
    ]
    keys = {
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": sizes.state,
        "ssm.time_step_rank": heads,
        "ssm.group_count": heads,
    }
    full = attention(sizes, gated=True)
    layers = [shared + (full if at % 4 == 3 else recurrent) for at in range(sizes.layers)]
    return _whole("qwen35", common_keys(sizes) | keys, layers, tied=False)


SHAPES = {"plain": plain, "hybrid": hybrid, "sliding-window": sliding_window, "moe": moe, "mla": mla}


@cache
def pinned_tree():
    """The source of the pinned engine, which a build keeps beside its build folder."""
    engine = testbed.pinned_engine()
    for folder in engine.parents:
        for tree in (folder / "src", folder):
            if (tree / "models" / "ggml-vocab-qwen2.gguf").exists():
                return tree
    raise testbed.SetupError(f"The source tree of {engine} is not beside it, and the tests need its models/.")


def template_file(name):
    """One of the pinned tree's chat templates, such as "Qwen3.5-4B"."""
    return pinned_tree() / "models" / "templates" / f"{name.removesuffix('.jinja')}.jinja"


@cache
def tokenizer_of(name):
    if name != "small":
        return random_model.read_tokenizer(pinned_tree() / "models" / f"ggml-vocab-{name}.gguf")
    whole = tokenizer_of("qwen2")
    words = whole[random_model.TOKENS][: _SMALL_VOCABULARY - len(_CONTROL_TOKENS) - len(_MARKER_TOKENS)]
    tokens, known = [*words, *_CONTROL_TOKENS, *_MARKER_TOKENS], set(words)
    types = [1] * len(words) + [_CONTROL] * len(_CONTROL_TOKENS) + [_USER_DEFINED] * len(_MARKER_TOKENS)
    merges = [merge for merge in whole["tokenizer.ggml.merges"] if merge.replace(" ", "") in known]
    return whole | {
        random_model.TOKENS: tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.padding_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
    }


def written(shape, name, *, template=None, vocabulary="small", quantized=False, seed=0, general=None):
    """Write any `shapes.Shape` as NAME.gguf, alone in its folder, unless it is there already."""
    recipe = repr((shape, template, vocabulary, quantized, seed, general)).encode()
    writers = b"".join(Path(file).read_bytes() for file in (__file__, random_model.__file__))
    folder = testbed.FOLDER / "tiny" / hashlib.sha256(recipe + writers).hexdigest()[:12]
    path, partial = folder / name / f"{name}.gguf", folder / f"{name}.partial"
    with locked(folder / "lock"):
        if not path.exists():
            text = template_file(template).read_text() if template else random_model.CHATML
            random_model.write_with(partial, shape, tokenizer_of(vocabulary), text, quantized, seed, general)
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
    return path


def model(shape="plain", *, name=None, template=None, vocabulary="small", quantized=False, seed=0, **sizes):
    """The path of a model that tests share, so never change it.

    shape: a key of SHAPES, or a `shapes.Shape` of your own.
    name: the file's name less `.gguf`, by default `tiny-SHAPE`.
    template: a name in the pinned tree's models/templates, by default bare ChatML.
    vocabulary: "small" is Qwen2's first 4096 tokens, with ChatML's, <think> and <tool_call>.
        Any other is NAME of the pinned tree's models/ggml-vocab-NAME.gguf, such as "qwen2" or "gemma-4".
    quantized: Q8_0, for large sizes. F32 keeps greedy output the same however requests are batched.
    sizes: fields of Sizes.
    """
    options = {"template": template, "vocabulary": vocabulary, "quantized": quantized, "seed": seed}
    if isinstance(shape, shapes.Shape):
        return written(shape, name or f"tiny-{shape.architecture}", **options)
    return written(SHAPES[shape](Sizes(**sizes)), name or f"tiny-{shape}", **options)


def projector(model_width=64, *, width=64, layers=2, image=224, patch=14):
    """A vision projector like Gemma 3's, for any model of that width. An image takes (image / patch / 4)² tokens."""
    square = [(f"attn_{name}", (width, width)) for name in ("q", "k", "v", "out")]
    layer = [*square, ("ffn_up", (width, 4 * width)), ("ffn_down", (4 * width, width))]
    layer += [("ln1", (width,)), ("ln2", (width,))]
    tensors = [(f"v.blk.{at}.{name}", shape) for at in range(layers) for name, shape in layer]
    tensors += [
        ("v.patch_embd", (patch, patch, 3, width)),
        ("v.position_embd", (width, (image // patch) ** 2)),
        ("v.post_ln", (width,)),
        ("mm.soft_emb_norm", (width,)),
        ("mm.input_projection", (model_width, width)),
    ]
    keys = {
        "has_vision_encoder": True,
        "projector_type": "gemma3",
        "use_gelu": True,
        "vision.embedding_length": width,
        "vision.feed_forward_length": 4 * width,
        "vision.block_count": layers,
        "vision.projection_dim": model_width,
        "vision.attention.head_count": width // 32,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_size": image,
        "vision.patch_size": patch,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    shape = shapes.Shape("clip", keys, [(f"{name}.weight", size) for name, size in tensors])
    return written(shape, "mmproj-tiny", general={"general.type": "mmproj"})


def long_rope(folder, original):
    """A Llama whose keys turn by other angles once a slot's context is over `original`."""
    sizes = Sizes()
    layer = [(name, shape) for name, shape in plain_layer(sizes) if not name.endswith(("q_norm", "k_norm"))]
    keys = {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": original}
    shape = _whole("llama", common_keys(sizes) | keys, [layer] * sizes.layers, tied=False)
    factors = [(f"rope_factors_{each}.weight", (sizes.head // 2,)) for each in ("long", "short")]
    path = shutil.copy(model(replace(shape, tensors=[*shape.tensors, *factors])), folder)
    next(each for each in gguf.GGUFReader(path, "r+").tensors if "long" in each.name).data[:] = 8
    return path


def adapter(folder):
    """A LoRA adapter for the plain model. It changes the values of attention, and so the cache."""
    sizes, chance = Sizes(), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path := folder / "adapter.gguf", "qwen3")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for at in range(sizes.layers):
        for half, shape in (("a", (8, sizes.width)), ("b", (sizes.kv_heads * sizes.head, 8))):
            writer.add_tensor(
                f"blk.{at}.attn_v.weight.lora_{half}", chance.standard_normal(shape, np.float32) / 4
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
