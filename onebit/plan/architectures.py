"""What the pinned llama.cpp knows of each architecture that its GGUF headers do not say.

`python -m scripts.check_architectures` compares these tables with the engine.
"""

from typing import NamedTuple


class Windows(NamedTuple):
    """In each run of `period` layers one attends to everything, and the others to a window."""

    period: int
    full_first: bool = False
    size: int = 0
    """Set where the engine ignores the file's own."""
    only_with_layers: int = 0
    """Set where only the model of this many layers has windows."""


WINDOWS = {
    "afmoe": Windows(4),
    "cohere2": Windows(4),
    "cohere2moe": Windows(4, full_first=True),
    "exaone-moe": Windows(4),
    "exaone4": Windows(4, only_with_layers=64),
    "gemma2": Windows(2),
    "gemma3": Windows(6),
    "gemma3n": Windows(5),
    "gemma4": Windows(6),
    "gpt-oss": Windows(2),
    "laguna": Windows(4, full_first=True),
    "limite": Windows(4),
    "llama4": Windows(4, size=8192),
    "mellum": Windows(4),
    "muse-glimmer": Windows(4),
    "olmo2": Windows(4),
    "plamo3": Windows(8),
    "ricursive": Windows(5),
    "smallthinker": Windows(4, full_first=True, size=4096),
}

ATTENTION_AND_STATE = frozenset({"falcon-h1", "zaya1"})
"""Each layer has both."""

NO_ATTENTION = frozenset({"mamba", "mamba2"})

ONE_BLOCK_A_LAYER = frozenset({"nemotron_h", "nemotron_h_moe"})
"""Each layer attends, or has a state, or is only a feed-forward block and keeps nothing."""

POOLING = frozenset({"deepseek4", "deepseek41"})
"""Each layer keeps a short window, and some pool the tokens before it."""

INDEXER_ROWS = {
    "deepseek32": 1,
    "dots3note": 1,
    "glm-dsa": 1,
    "glm5-next": 3,
    "hy_v4": 1,
    "kimi-k31": 1,
    "minimax-m3": 2,
    "mistral-large4": 1,
    "qwen4exp": 2,
}
"""Sparse attention keeps this many keys for each token, by which it picks what to attend to."""

_COMPARED = """
    afmoe arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 beam bloom chatglm clover_moe codeshell
    cogvlm cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek32 deepseek4 deepseek41
    domynedge dots1 dots3note dream ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1 flint
    gemma gemma2 gemma3 gemma4 glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptneox granite granite_swa
    granitehybrid granitemoe grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
    internlm2 jais jais2 jamba k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1 laguna lfm2 lfm2moe lfm3
    limite llada llada-moe llama llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2
    minicpm minicpm3 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 moshi mpt muse-glimmer
    muse-spark nanbeige nemotron nemotron_h nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr
    pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35
    qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive rnd1 seed_oss
    smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 talkie xing4_0 xverse zonos3
"""
# The engine cannot make these up. Encoders keep no cache, and gemma3n keeps its own as gemma4 does.
_READ = """
    bert eurobert gemma-embedding gemma3n jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert
    nomic-bert-moe
"""
KNOWN = frozenset((_COMPARED + _READ).split())
"""For any other, the plan warns that its sums may be off."""
