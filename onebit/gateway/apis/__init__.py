"""The APIs that clients speak. Each is translated to chat, completions or embeddings, and its answers back."""
