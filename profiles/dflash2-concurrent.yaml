# The setup that Lucebox's authors report for a Radeon AI PRO R9700, with Qwen3.8-27B Q4_K_M and a Q8_0 draft.
# On Lucebox (--engine NAME) it gives three lanes of 4096, a pool of 12288, a width of 8 and a window of 2048, with
# sampled lanes speculating too. On llama-server it gives the nearest settings. Each engine needs its own draft file.
format: 1
description: Three slots of 4096 that all speculate with a DFlash2 draft. Give MODEL and --draft.
parallel: 3
ctx_per_slot: 4096
spec: dflash2
draft_max: 7
args: --spec-draft-sampling probabilistic
