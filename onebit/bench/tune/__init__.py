"""Searching for faster settings."""
