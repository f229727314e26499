# What holds on every device. Rules here follow the device's own.
cmake:
  CMAKE_BUILD_TYPE: Release
  CMAKE_BUILD_RPATH_USE_ORIGIN: "ON"
  GGML_RPC: "ON"
  LLAMA_BUILD_TESTS: "OFF"
  LLAMA_BUILD_EXAMPLES: "OFF"
  # The chat page is an unpinned download, and onebit fetches models itself.
  LLAMA_USE_PREBUILT_UI: "OFF"
  LLAMA_OPENSSL: "OFF"

args: [--jinja, --metrics]
why:
  --jinja: Uses the model's own chat template, which tool calls need.
  --metrics: Lets onebit pass the engine's counters on at /metrics.
  -ngl: Puts every layer on the GPU.

rules:
  - id: hrx-pin-qwen4exp
    pins: [hrx]
    when: {architecture: [qwen4exp]}
    verdict: refuse
    why: The hrx pin does not have the qwen4exp architecture.
    hint: >-
      Use the upstream pin, with `onebit build --device vulkan --pin upstream` and --device vulkan.
      For HRX, run `onebit build --device hrx`.

  - id: hrx-pin-auto-context
    pins: [hrx]
    when: {}
    max_auto_context: 32768
    repeatable: false
    why: On the hrx pin, onebit chooses at most 32768 tokens of context in total.
    hint: For more, build the hrx-next pin with `onebit build --device hrx`.

  - id: hrx-pin-embedding-auto-context
    pins: [hrx]
    when: {mode: [embedding, reranking]}
    max_auto_context: 512
    why: An input to embed or rank must fit one micro-batch, and the hrx pin fails with one over 512.

  - id: hrx-pin-long-context
    pins: [hrx]
    when: {context_over: 32768}
    verdict: warn
    why: Failures with more than 32768 tokens of context are mended only in the hrx-next pin.
    hint: Build that pin with `onebit build --device hrx`, or check this setup with `onebit verify`.

  - id: hrx-pin-large-ubatch
    pins: [hrx]
    when: {ubatch_over: 512}
    verdict: warn
    why: Failures with a micro-batch over 512 are mended only in the hrx-next pin.
    hint: Use --ubatch-size 512, or check this setup with `onebit verify`.

  - id: hrx-pin-mtp
    pins: [hrx]
    when: {speculation: [draft-mtp]}
    verdict: warn
    why: Faults with MTP drafts are mended only in the hrx-next pin.
    hint: Use --spec none, or check this setup with `onebit verify`.

  - id: hrx-pin-mla
    pins: [hrx]
    when: {mla: true}
    verdict: refuse
    silent_fault: true
    why: On the hrx pin, MLA models answer with garbage from 512 prompt tokens on.
    hint: Use the hrx-next pin (`onebit build --device hrx`), or the upstream pin (`onebit build --device vulkan`).

  - id: hrx-pin-quant
    pins: [hrx]
    when: {weight_types: [Q2_K, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, MXFP4]}
    verdict: refuse
    silent_fault: true
    why: On the hrx pin, Q2_K, IQ1, IQ2, IQ3_XXS and MXFP4 weights can answer with garbage.
    hint: >-
      Use the hrx-next pin (`onebit build --device hrx`), the upstream pin (`onebit build --device vulkan`),
      or another quant such as Q4_K_M.

  - id: strix-halo-qwen4exp-kv
    family: strix-halo
    when: {architecture: [qwen4exp], kv_type_not: [f16]}
    verdict: refuse
    why: The strix-halo fork asserts while loading qwen4exp with any KV type but f16.
    hint: Use --cache-type f16. Later commits of the fork do not assert; on one, add --ignore-rule strix-halo-qwen4exp-kv.

  - id: strix-halo-mtp-width
    family: strix-halo
    when: {architecture: [qwen4exp], speculation: [draft-mtp], draft_max_over: 2}
    verdict: warn
    why: At commits be905cf7 and d67d5883 of the strix-halo fork, an MTP draft of 3 tokens was never accepted.
    hint: Use --draft-max 2, and check acceptance with `onebit verify`.

  - id: unified-memory-inherited
    when: {}
    drop_exported: GGML_CUDA_ENABLE_UNIFIED_MEMORY
    why: It is reported to corrupt output on gfx1151, on some builds even with a value of 0.

  - id: hsa-override-other-chip
    when: {unfit_gfx_override: true}
    drop_exported: HSA_OVERRIDE_GFX_VERSION
    why: It makes ROCm run the kernels of a later chip than this GPU, or of another generation.
