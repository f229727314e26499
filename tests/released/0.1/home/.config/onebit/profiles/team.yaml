format: 1
extends:
- coder
parallel: 3
api_key_file: /home/user/keys
