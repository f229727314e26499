"""Checks on whole machines, made as Debian roots. They need root, take long, and are not part of CI."""
