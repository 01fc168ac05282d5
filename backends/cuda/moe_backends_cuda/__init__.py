"""The moe_backends backend for NVIDIA GPUs of compute capability 8.0 and up."""
