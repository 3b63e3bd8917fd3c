"""Helpers with no search concepts."""
