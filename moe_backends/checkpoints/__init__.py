"""Readers for what model folders and hub repositories hold."""
