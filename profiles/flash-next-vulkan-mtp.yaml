# Reported on gfx1150.
format: 1
description: Flash-Next with an MTP draft on Vulkan, with the strix-halo fork. Give MODEL and --draft.
family: strix-halo
device: vulkan
parallel: 4
ctx_size: 128k
gpu_layers: 99
spec: mtp
draft_max: 2
args: -kvu -ngld 99 --load-mode none --lazy-mode on-direct
env:
  GGML_VK_MMV_NO_SPLIT: "1"
