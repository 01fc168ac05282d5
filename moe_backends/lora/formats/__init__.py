"""Adapter files: their layouts, tensor names and configs."""
