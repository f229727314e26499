prefix: HRX
nodes: [kfd, render]
auto_slots: 1
args: [-ngl, "99"]
build:
  pin: hrx-next
  gfx: [gfx1100, gfx1151]
  cmake:
    GGML_HRX: "ON"
    GGML_VULKAN: "ON"
    GGML_HIP: "OFF"
    # Or the fork runs npm to build its chat page.
    LLAMA_BUILD_UI: "OFF"

rules:
  - id: hrx-delta-net-slots
    pins: [hrx]
    when: {several_slots: true, delta_net: true}
    verdict: refuse
    why: >-
      The hrx pin has no kernel for gated delta-net layers over several sequences, so requests would fail
      half way.
    hint: >-
      Use --device vulkan, or --parallel 1. The hrx-next pin runs up to 8 slots:
      `onebit build --device hrx`.

  - id: hrx-next-delta-net-slots
    pins: [hrx-next]
    when: {slots_over: 8, delta_net: true}
    verdict: refuse
    why: The hrx-next pin's kernel for gated delta-net layers takes at most 8 sequences.
    hint: Use --parallel 8, or --device vulkan.

  - id: hrx-embedding-slots
    when: {mode: [embedding, reranking], several_slots: true}
    verdict: refuse
    why: HRX's kernels embed and rank one sequence at a time.
    hint: Use --parallel 1, or --device vulkan.

  - id: hrx-embedding-auto-context
    when: {mode: [embedding, reranking]}
    max_auto_context: 2048
    why: HRX's kernels embed and rank at most 2048 tokens.

  - id: hrx-embedding-context
    when: {mode: [embedding, reranking], context_over: 2048}
    verdict: refuse
    why: HRX's kernels embed and rank at most 2048 tokens.
    hint: Use -c 2048, or --device vulkan.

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
    when: {flash_attn: ["off"]}
    verdict: refuse
    why: HRX cannot run the graph without flash attention.
    hint: Use --flash-attn on, or --device vulkan.

  - id: hrx-gfx
    when: {gfx_not: [gfx1100, gfx1151]}
    verdict: refuse
    why: HRX has kernels for gfx1100 and gfx1151 only.
    hint: Use --device vulkan.

  - id: hrx-kv-type
    when: {kv_type_not: [f16]}
    verdict: refuse
    why: HRX's attention takes only an f16 KV cache.
    hint: Use --cache-type f16, or --device vulkan.

  - id: hrx-pin-memory-leak
    pins: [hrx]
    when: {}
    verdict: warn
    why: >-
      On the hrx pin, GPU memory grows without bound, by one program for each new prompt length. One report
      has 24.6 GiB after 28 requests to an 8B model.
    hint: The hrx-next pin mends that. Build it with `onebit build --device hrx`.

  - id: hrx-pin-delta-net
    pins: [hrx]
    when: {delta_net: true}
    verdict: warn
    why: GPU faults when a request to a gated delta-net model is repeated are mended only in the hrx-next pin.
    hint: Use that pin or --device vulkan, or check this setup with `onebit verify`.

  # Later runtimes want these two, with HRX_ALLOW_NO_SVM=1.
  - id: hrx-no-svm
    pins: [hrx]
    when: {}
    drop_exported: HSA_USE_SVM=0
    why: On the hrx pin, HSA_USE_SVM=0 leaves no device.

  - id: hrx-no-userptr
    pins: [hrx]
    when: {}
    drop_exported: HSA_USERPTR_FOR_PAGED_MEM=0
    why: On the hrx pin, HSA_USERPTR_FOR_PAGED_MEM=0 makes the GPU fault.
