"""Routed experts in host memory, for a layer whose tokens are on an accelerator."""
