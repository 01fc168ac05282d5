"""The moe_backends backend for AMD Instinct GPUs: gfx90a, gfx942 and gfx950."""
