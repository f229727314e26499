# For gfx1151 only. With commits of the fork before 03895887a, no draft is accepted from 4k prompt tokens on.
# Export ENABLE_RETAINED_PM4=1 to get retained graphs in place of GGML_CUDA_DISABLE_GRAPHS.
format: 1
description: Flash-Next with an MTP draft on HIP, with the strix-halo fork. Give MODEL and --draft.
family: strix-halo
device: hip
parallel: 1
ctx_size: 256k
gpu_layers: 999
flash_attn: "on"
cache_type: f16
batch_size: 16384
ubatch_size: 16384
spec: mtp
draft_max: 2
args: --spec-draft-ngl 99 --spec-draft-p-split 0.10 -fit off --load-mode none --lazy-mode on-direct --metrics
env:
  GGML_HIP_ENABLE_UNIFIED_MEMORY: "1"
  GGML_CUDA_DISABLE_GRAPHS: "1"
