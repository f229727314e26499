format: 1
model: /home/user/models/small.gguf
alias:
- swapped
ctx_size: 512
parallel: 1
idle_unload: 60
presets:
  swapped:cold:
    force:
      temperature: 0
      chat_template_kwargs:
        enable_thinking: false
    defaults:
      top_k: 5
