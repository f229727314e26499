"""What a projector needs: a micro-batch for some kinds of image, and memory to encode the largest."""

from onebit.config.values import MIB
from onebit.engines.llama.planning.flags import Flags
from onebit.models.facts import ModelFacts
from onebit.plan.kv_cache import F32

# By kind: the patches that make one token, and the most tokens of an image. Other kinds scale to a fixed size.
_ANY_SIZE = {
    "deepseek4v": (9, 2048),
    "exaone4_5": (4, 4096),
    "gemma4uv": (1, 1120),
    "gemma4v": (9, 1120),
    "glm4v": (4, 4096),
    "glm5v": (4, 4096),
    "hunyuanvl": (4, 16384),
    "kimik25": (4, 4096),
    "kimik31": (4, 4096),
    "kimivl": (4, 1024),
    "lfm2": (4, 256),
    "lfm3vl": (4, 4096),
    "ling3vl": (4, 4096),
    "minimax_m3": (4, 576),
    "muse-glimmer": (4, 4096),
    "pixtral": (4, 1024),
    "qwen2.5o": (4, 4096),
    "qwen2.5vl_merger": (4, 4096),
    "qwen2vl_merger": (4, 4096),
    "qwen3vl_merger": (4, 4096),
    "sensenova_u1": (4, 4096),
}
# The text model attends to such an image both ways, so all of it must be in one micro-batch.
_WHOLE_IMAGE = ("gemma3", "gemma4v", "gemma4uv", "sensenova_u1", "deepseek4v")
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)
_GEMMA3_PATCHES_A_TOKEN = 16
_UNKNOWN_ENCODER = 512 * MIB
KERNELS = 96 * MIB
"""What the encoder adds to a GPU's driver."""


def _kind(projector: ModelFacts) -> str:
    return str(projector.get("vision.projector_type") or projector.get("projector_type"))


def _largest_image(projector: ModelFacts, flags: Flags) -> tuple[int, int]:
    """In patches, and in tokens."""
    patch = max(projector.number("vision.patch_size"), 1)
    if _kind(projector) not in _ANY_SIZE:
        patches = (projector.number("vision.image_size") // patch) ** 2
        return patches, patches // _GEMMA3_PATCHES_A_TOKEN
    merged, usual = _ANY_SIZE[_kind(projector)]
    stated = projector.number("vision.image_max_pixels") // (patch * patch * merged)
    tokens = max(flags.number("--image-max-tokens", 0), 0) or stated or usual
    return tokens * merged, tokens


def tokens_in_one_ubatch(projector: ModelFacts, flags: Flags) -> int:
    """0 where the engine may cut an image into several."""
    kind, width = _kind(projector), projector.number("vision.projection_dim")
    if kind not in _WHOLE_IMAGE or (kind == "gemma4v" and width in _CAUSAL_GEMMA4_WIDTHS):
        return 0
    return _largest_image(projector, flags)[1]


def encoder_bytes(projector: ModelFacts, flags: Flags) -> int:
    """The compute buffer, once the largest image has been encoded."""
    patches, _ = _largest_image(projector, flags)
    if not patches:
        return _UNKNOWN_ENCODER
    width = projector.number("vision.embedding_length")
    pixels = 3 * projector.number("vision.patch_size") ** 2
    per_patch = projector.number("vision.feed_forward_length") + 4 * width + pixels
    if flags.text("-fa") == "off":
        per_patch += patches * projector.number("vision.attention.head_count")
    if projector.number("vision.n_wa_pattern"):
        per_patch += patches * 3 // 2  # The mask of its windows, in F32 and in F16.
    return patches * per_patch * F32


def image_bytes(projector: ModelFacts, flags: Flags) -> int:
    """What the host holds of the largest image: its pixels on their way in, and its embeddings."""
    patches, tokens = _largest_image(projector, flags)
    pixels = patches * 3 * projector.number("vision.patch_size") ** 2
    return (3 * pixels + 2 * tokens * projector.number("vision.projection_dim")) * F32
