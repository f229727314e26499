format: 1
default_model: /home/user/models/small.gguf
allow_origin:
- https://chat.example.com
- https://wiki.example.com
memory_floor: 1024
