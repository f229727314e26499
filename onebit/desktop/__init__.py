"""systemd units, service notifications and launcher entries."""
