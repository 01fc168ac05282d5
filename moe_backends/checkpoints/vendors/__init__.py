"""Readers for the checkpoints that one vendor's quantizer writes. Each has a `format_of`, which `schemes` lists."""
