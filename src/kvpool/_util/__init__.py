"""Helpers that know nothing of kvpool."""
