"""systemd units and desktop launchers."""
