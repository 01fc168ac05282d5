"""The pipeline for one to four tokens: two matrix-vector kernels."""
