"""The moe_backends backend for AMD Instinct and Radeon GPUs. `gpu_info.py` lists them."""
