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
    except_pins: [upstream]
    when: {gfx: [gfx1150, gfx1151], several_slots: true}
    args: [--no-kv-unified]
    why: With a shared KV cache, HIP on gfx1150 and gfx1151 let answers cross between requests.
    hint: Leave out -kvu, or use --device vulkan.

  - id: hip-apu-verify
    except_pins: [upstream]
    when: {gfx: [gfx1150, gfx1151]}
    silent_fault: true
    check_long_prompt: true
    why: >-
      On gfx1150 and gfx1151, HIP builds of July to September 2026 corrupt prompts that are longer than the
      micro-batch.
    hint: Use the upstream pin, which has the fix (`onebit build --device hip`), or --device vulkan.

  - id: strix-halo-retained-pm4
    family: strix-halo
    when: {variable_set: ENABLE_RETAINED_PM4}
    env: {DEBUG_HIP_GRAPH_PM4: "1", GGML_CUDA_DISABLE_GRAPHS: null}
    why: ENABLE_RETAINED_PM4=1 asks for the strix-halo fork's retained graphs, reported about 4% faster.
