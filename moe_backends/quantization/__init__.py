"""Quantized formats as data, with one quantizer, one dequantizer and one canonical packing."""
