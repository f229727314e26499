"""llama.cpp's llama-server, and its forks."""
