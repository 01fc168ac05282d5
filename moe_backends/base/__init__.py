"""Argument checks, devices, torch modes and file I/O. Nothing here knows about experts."""
