"""The flags that llama-server knows: those that onebit reasons about, and what one binary's --help lists."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

# The first name is the key by which onebit knows a flag. Names after `/` turn it off; `=` marks a value;
# `$` gives the variable after LLAMA_ARG_. Names that engines have dropped stay, so that they get respelled.
_KNOWN = """
-m --model = $MODEL | -np --parallel = $N_PARALLEL | -c --ctx-size = $CTX_SIZE | --device -dev = $DEVICE
-ngl --gpu-layers --n-gpu-layers = $N_GPU_LAYERS | -b --batch-size = $BATCH | -ub --ubatch-size = $UBATCH
-t --threads = $THREADS | -tb --threads-batch = | -fa --flash-attn = $FLASH_ATTN | --alias -a = $ALIAS
-ctk --cache-type-k = $CACHE_TYPE_K | -ctv --cache-type-v = $CACHE_TYPE_V | --cache-ram -cram = $CACHE_RAM
-kvu --kv-unified / --no-kv-unified -no-kvu $KV_UNIFIED | --kv-unified-per-slot = $KV_UNIFIED_PER_SLOT
-kvo --kv-offload / -nkvo --no-kv-offload $KV_OFFLOAD | --swa-full $SWA_FULL | --jinja / --no-jinja $JINJA
--ctx-checkpoints -ctxcp --swa-checkpoints = $CTX_CHECKPOINTS | --checkpoint-min-step -cms =
--cache-idle-slots / --no-cache-idle-slots | --context-shift / --no-context-shift $CONTEXT_SHIFT
--load-mode -lm = $LOAD_MODE | --lazy-mode -lzm = $LAZY_MODE | --mmap / --no-mmap $MMAP | --mlock $MLOCK
--direct-io -dio / --no-direct-io -ndio $DIO | -fit --fit = $FIT | --rpc = $RPC
-ot --override-tensor = $OVERRIDE_TENSOR | -cmoe --cpu-moe $CPU_MOE | -ncmoe --n-cpu-moe = $N_CPU_MOE
-ncffn --n-cpu-ffn = | -ts --tensor-split = $TENSOR_SPLIT | -sm --split-mode = $SPLIT_MODE
-mg --main-gpu = $MAIN_GPU | -fitc --fit-ctx = $FIT_CTX | -fitt --fit-target = $FIT_TARGET
--moe-cache-mib = $MOE_CACHE_MIB | --mmproj-device -mmdev = | --sleep-idle-seconds =
--image-max-tokens = $IMAGE_MAX_TOKENS | --op-offload / --no-op-offload | --no-host $NO_HOST
--override-kv = | --lora = | --lora-scaled = | --control-vector = | --control-vector-scaled = | --shard --ple =
--mmproj -mm = $MMPROJ | --mmproj-auto / --no-mmproj --no-mmproj-auto | --mmproj-offload / --no-mmproj-offload
--embedding --embeddings $EMBEDDINGS | --reranking --rerank $RERANKING | --pooling = $POOLING
--spec-type = $SPEC_TYPE | -md --spec-draft-model --model-draft = $SPEC_DRAFT_MODEL
--spec-draft-n-max --draft-max --draft --draft-n = $SPEC_DRAFT_N_MAX
--spec-draft-n-min --draft-min --draft-n-min = | --spec-draft-p-min --draft-p-min =
--spec-draft-p-split --draft-p-split = | --spec-draft-device -devd --device-draft = | --spec-draft-sampling =
--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft =
--spec-draft-type-k -ctkd --cache-type-k-draft = | --spec-draft-type-v -ctvd --cache-type-v-draft =
--metrics $ENDPOINT_METRICS | --slots / --no-slots $ENDPOINT_SLOTS | --slot-save-path =
-n --predict --n-predict = $N_PREDICT | -s --seed = | --temp --temperature = | --top-k = | --top-p = | --min-p =
-l --logit-bias = | -r --reverse-prompt = | --dry-sequence-breaker = | -lv --verbosity --log-verbosity =
--chat-template = | --chat-template-file = | --chat-template-kwargs = | --warmup / --no-warmup
--spec-ngram-simple-size-m = | --spec-ngram-simple-size-n = | --spec-ngram-mod-n-max = | --spec-default
--spec-draft-override-tensor -otd --override-tensor-draft = | --tags =
--cache-prompt / --no-cache-prompt $CACHE_PROMPT
--max-pause = $MAX_PAUSE | --spec-adaptive / --no-spec-adaptive $SPEC_ADAPTIVE
--repack / --no-repack -nr $REPACK | --rope-freq-scale = | --yarn-orig-ctx =
--ui --webui / --no-ui --no-webui | -v --verbose --log-verbose | --rope-scaling = | --rope-scale =
--host = $HOST | --port = $PORT | --api-key = | --api-key-file = $API_KEY_FILE | --api-prefix = $API_PREFIX
--ssl-key-file = | --ssl-cert-file = | -hf -hfr --hf-repo = $HF_REPO | -hft --hf-token = | -mu --model-url =
-dr --docker-repo = | -hfd -hfrd --spec-draft-hf --hf-repo-draft = | --models-dir = | --models-preset =
--help -h --usage | --version | --list-devices
"""
_HELP_COLUMN = 40
_NAMES = re.compile(r"(?:-[\w.-]+,\s+)*-[\w.-]+")
# Flags whose every value has a bullet in the help. Elsewhere bullets are examples.
_BULLETED = ("--load-mode", "--lazy-mode")


@dataclass(frozen=True)
class FlagSpec:
    names: tuple[str, ...]
    negatives: tuple[str, ...] = ()
    arity: int = 0
    variable: str | None = None
    choices: tuple[str, ...] = ()
    removed: str | None = None
    """What the engine says to use instead."""

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.names + self.negatives


class FlagTable:
    def __init__(self, specs: Iterable[FlagSpec]) -> None:
        self.specs = tuple(specs)
        self._by_name = {name: spec for spec in self.specs for name in spec.spellings}
        self._by_variable = {spec.variable: spec for spec in self.specs if spec.variable}

    def find(self, name: str) -> FlagSpec | None:
        return self._by_name.get(name) or self._by_name.get(normal_name(name))

    def for_variable(self, variable: str) -> FlagSpec | None:
        return self._by_variable.get(variable)

    def accepts(self, name: str) -> bool:
        spec = self.find(name)
        return spec is not None and spec.removed is None


def normal_name(name: str) -> str:
    """The engine reads `--ctx_size` as `--ctx-size`."""
    return name.replace("_", "-") if name.startswith("--") else name


def _known(text: str) -> FlagSpec:
    positive, _, negative = text.partition("/")
    names, negatives = (tuple(w for w in part.split() if w.startswith("-")) for part in (positive, negative))
    variable = text.partition("$")[2].strip()
    return FlagSpec(names, negatives, int("=" in text), f"LLAMA_ARG_{variable}" if variable else None)


BUILT_IN = FlagTable(_known(text) for text in re.split(r"[|\n]", _KNOWN) if text.strip())


def _choices(names: list[str], placeholder: str, lines: list[str]) -> list[str]:
    if listed := re.fullmatch(r"\{([\w,-]+)\}", placeholder):
        return listed[1].split(",")
    if "--spec-type" in names and re.search("[,|]", placeholder):
        return re.findall(r"[\w-]+", placeholder)
    if allowed := re.search(r"allowed values: ([\w, ]+)", " ".join(lines)):
        return re.findall(r"\w+", allowed[1])
    if any(name in _BULLETED for name in names):
        return [found[1] for line in lines if (found := re.match(r"- ([\w+-]+):", line))]
    return []


def _from_entry(head: str, lines: list[str]) -> FlagSpec | None:
    if not (match := _NAMES.match(head)):
        return None
    names = re.split(r",\s+", match[0])
    placeholder, *beside = re.split(r"\s{2,}", head[match.end() :].rstrip(), maxsplit=1)
    placeholder, lines = placeholder.strip(), beside + lines
    text = " ".join(lines)

    # Negative forms come last: each `--no-...`, and the short form just before the first.
    first = next((at for at, name in enumerate(names) if at and name.startswith("--no-")), len(names))
    if 1 < first < len(names) and not names[first - 1].startswith("--"):
        first -= 1
    if names[0].startswith(("--no-", "-no")):
        first = len(names)
    variable = re.search(r"\(env: (LLAMA_ARG_\w+)\)", text)
    removed = re.search(r"the argument has been removed\.?\s*([^(]*)", text)
    return FlagSpec(
        tuple(names[:first]),
        tuple(names[first:]),
        2 if re.fullmatch(r"[A-Z]+ [A-Z]+", placeholder) else int(bool(placeholder)),
        variable[1] if variable else None,
        tuple(_choices(names, placeholder, lines)),
        removed[1].strip() if removed else None,
    )


@lru_cache(maxsize=8)
def parse_help(text: str) -> FlagTable | None:
    """None when the text is not llama-server's help, so that nothing is known about the flags."""
    entries: list[tuple[str, list[str]]] = []
    for line in text.splitlines():
        if line.startswith("-") and not line.startswith("---"):
            entries.append((line, []))
        elif entries and line.startswith(" " * (_HELP_COLUMN // 2)):
            entries[-1][1].append(line.strip())
    flag_table = FlagTable(spec for head, lines in entries if (spec := _from_entry(head, lines)))
    return flag_table if flag_table.accepts("--model") and flag_table.accepts("--ctx-size") else None
