"""The native moe_backends backend for CPUs: C kernels that are compiled on first use."""
