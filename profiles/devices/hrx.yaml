prefix: HRX
nodes: [kfd, render]
auto_slots: 1
args: [-ngl, "99"]
build:
  pin: hrx
  backends: [hrx, vulkan, cpu]
  gfx: [gfx1100, gfx1151]
  cmake:
    GGML_HRX: "ON"
    GGML_VULKAN: "ON"
    GGML_HIP: "OFF"

# The three rules for several slots name no family: they apply to any engine that offers an HRX device.
rules:
  - id: hrx-delta-net-slots
    when: {several_slots: true, delta_net: true}
    verdict: refuse
    why: HRX has no kernel for gated delta-net layers over several sequences, so requests would fail half way.
    hint: Use --device vulkan, or --parallel 1.

  - id: hrx-shared-kv
    when: {several_slots: true}
    args: [-kvu]
    why: >-
      A KV cache per slot has four dimensions and HRX's flash attention takes three, so attention would
      fall to the CPU, at about a quarter of the speed.
    hint: Leave out --no-kv-unified, or use --parallel 1.

  - id: hrx-qwen-attention
    when: {several_slots: true}
    merge_env: {GGML_HRX_DISABLE_DISPATCH: qwen.attention}
    why: >-
      HRX's qwen.attention path masks by position and ignores sequences, so one request's text would
      appear in another's answer.

  - id: hrx-flash-attention
    family: hrx
    when: {flash_attn: ["off"]}
    verdict: refuse
    why: HRX cannot run the graph without flash attention.
    hint: Use --flash-attn on, or --device vulkan.

  - id: hrx-gfx
    family: hrx
    when: {gfx_not: [gfx1100, gfx1151]}
    verdict: refuse
    why: HRX has kernels for gfx1100 and gfx1151 only.
    hint: Use --device vulkan.
