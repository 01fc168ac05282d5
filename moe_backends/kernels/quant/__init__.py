"""Quantizing activations and reading packed weights."""
