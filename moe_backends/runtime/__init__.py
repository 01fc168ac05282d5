"""Choosing a backend and calling it."""
