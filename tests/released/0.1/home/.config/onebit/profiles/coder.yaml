format: 1
description: 'Für Code: ''fast'''
device: cpu
parallel: 2
ctx_per_slot: 1024
alias:
- coder
threads: 1
cache_type: q8_0
env:
  MY_FLAG: '1'
keep_cache: true
idle_unload: 600.0
port: 8123
model: /home/user/models/small.gguf
args:
- --seed
- '7'
