prefix: ROCm
nodes: [kfd, render]
auto_slots: 4
args: [-ngl, "99"]
build:
  pin: upstream
  cmake:
    GGML_HIP: "ON"
  cmake_by_gfx:
    # hipBLAS gave wrong products on this chip.
    gfx1151: {GGML_CUDA_FORCE_MMQ: "ON"}

rules:
  - id: hip-apu-kv-per-slot
    when: {gfx: [gfx1150, gfx1151], several_slots: true}
    args: [--no-kv-unified]
    why: With a shared KV cache, HIP on gfx1150 and gfx1151 let answers cross between requests.
    hint: Leave out -kvu, or use --device vulkan.

  - id: hip-apu-verify
    when: {gfx: [gfx1150, gfx1151]}
    verdict: warn
    why: >-
      HIP on gfx1150 and gfx1151 is reported to mix answers and to corrupt prompts longer than the
      micro-batch (llama.cpp issues 25992 and 28211).
    hint: Run `onebit verify` with these options.

  - id: strix-halo-retained-pm4
    family: strix-halo
    when: {variable_set: ENABLE_RETAINED_PM4}
    env: {DEBUG_HIP_GRAPH_PM4: "1", GGML_CUDA_DISABLE_GRAPHS: null}
    why: ENABLE_RETAINED_PM4=1 asks for the strix-halo fork's retained graphs, reported about 4% faster.

  - id: hsa-override-other-chip
    when: {variable_set: HSA_OVERRIDE_GFX_VERSION=11.5.1, gfx_not: [gfx1151]}
    verdict: warn
    why: HSA_OVERRIDE_GFX_VERSION=11.5.1 makes ROCm run gfx1151 kernels, and this GPU is another chip.
    hint: Add --unset-env HSA_OVERRIDE_GFX_VERSION.
