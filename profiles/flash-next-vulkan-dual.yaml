# For a 128 GB Strix Halo and 103.7 GiB of weights. The flags are inferred from the setup's description.
format: 1
description: Flash-Next with two slots of 256k on Vulkan, partly on the CPU, with memory guards. Give MODEL.
device: vulkan
parallel: 2
ctx_size: 512k
gpu_layers: 40
batch_size: 512
ubatch_size: 128
cache_type: q8_0
cache_ram: 4096
start_gate: 1GiB
memory_floor: 18GiB
args: --no-cache-idle-slots --load-mode mmap -ot per_layer_token_embd=CPU
