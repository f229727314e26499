# Reported on a Radeon AI PRO R9700 with Qwen3.8-27B Q4_K_M and a Q8_0 draft, on another engine.
# These are the equivalent llama-server settings.
format: 1
description: Three slots of 4096 that all speculate with a DFlash2 draft. Give MODEL and --draft.
parallel: 3
ctx_per_slot: 4096
spec: dflash2
draft_max: 7
args: --spec-draft-sampling probabilistic
