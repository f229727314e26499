"""Child processes, their supervision, and which models are resident."""
