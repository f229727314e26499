"""Typer commands and their rendering. No decisions are made here."""
