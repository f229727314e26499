"""A model whose weights are set so that it answers a cue in its prompt with a fixed text, and then stops.

Random weights never call a tool. This one does, through the real engine's template, grammar and parser. Each cue
and each piece of a reply is one token. Its only attention head looks at the strongest cue anywhere in the prompt.
"""

import gguf
import numpy as np

from scripts import random_model
from tests.support import tiny_models

_WIDTH = 64
# Dimensions of the hidden state. The last three each begin a range, with one for every cue or piece.
_ALWAYS, _IS_NO_PIECE, _IS_CUE, _SAW_CUE, _IS_PIECE = 0, 1, 2, 12, 22
# With so large a RoPE base, the last pair of a head's dimensions does not turn with the position.
_ROPE_BASE, _UNTURNED = 1e30, _WIDTH - 2
# What may follow the last token weighs most. Among those tokens the cue decides.
_FOLLOWS, _CUED, _UNCUED = 100, 5, 10


def write(path, template, otherwise, replies, markers=(), before_template=""):
    """replies: for each cue, the pieces of its reply. Of several cues in a prompt, the one listed last wins.

    markers: the template's special tokens that Qwen2's vocabulary lacks.
    """
    tokenizer = random_model.read_tokenizer(tiny_models.pinned_tree() / "models" / "ggml-vocab-qwen2.gguf")
    tokens, types = tokenizer[random_model.TOKENS], tokenizer["tokenizer.ggml.token_type"]
    pieces = list(dict.fromkeys(piece for reply in (otherwise, *replies.values()) for piece in reply))
    own = {}
    for text in (*markers, *replies, *pieces):
        if text not in tokens:
            tokens.append(text)
            types.append(int(gguf.TokenType.USER_DEFINED))
        own[text] = tokens.index(text)
    end = tokenizer["tokenizer.ggml.eos_token_id"] = tokens.index("<|im_end|>")

    embedding, head = np.zeros((2, len(tokens), _WIDTH), np.float16)
    query, key, value, out, nothing = np.zeros((5, _WIDTH, _WIDTH), np.float32)
    embedding[:, [_ALWAYS, _IS_NO_PIECE]] = query[_UNTURNED, _ALWAYS] = 1
    for at, piece in enumerate(pieces):
        embedding[own[piece], [_IS_NO_PIECE, _IS_PIECE + at]] = 0, 1
    for reply in (otherwise, *replies.values()):
        before = [_IS_NO_PIECE, *(_IS_PIECE + pieces.index(piece) for piece in reply)]
        head[[*(own[piece] for piece in reply), end], before] = _FOLLOWS
    head[[own[piece] for piece in otherwise], _ALWAYS] = _UNCUED
    for at, (cue, reply) in enumerate(replies.items()):
        types[own[cue]] = int(gguf.TokenType.USER_DEFINED)  # So that it is one token wherever it stands.
        embedding[own[cue], _IS_CUE + at] = value[at, _IS_CUE + at] = out[_SAW_CUE + at, at] = 1
        key[_UNTURNED, _IS_CUE + at] = 6 * (at + 1)
        head[[own[piece] for piece in reply], _SAW_CUE + at] = _CUED

    writer = gguf.GGUFWriter(path, "llama")
    keys = {
        "llama.block_count": 1,
        "llama.context_length": 262144,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.head_count_kv": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "llama.rope.freq_base": _ROPE_BASE,
        "tokenizer.chat_template": before_template + tiny_models.template_file(template).read_text(),
    }
    for name, setting in (keys | tokenizer).items():
        random_model.add_key(writer, name, setting)
    ones = np.ones(_WIDTH, np.float32)
    layer = {"attn_q": query, "attn_k": key, "attn_v": value, "attn_output": out, "attn_norm": ones}
    layer |= {"ffn_norm": ones, "ffn_gate": nothing, "ffn_up": nothing, "ffn_down": nothing}
    tensors = {"token_embd": embedding, "output": head, "output_norm": ones}
    for name, tensor in (tensors | {f"blk.0.{name}": each for name, each in layer.items()}).items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def xml_call(tool, name, value):
    """The middle of a call in the templates of Qwen3.5 and Qwen3-Coder."""
    return f"\n<function={tool}>\n<parameter={name}>\n{value}\n</parameter>\n</function>\n"
