"""The pipeline for one to four tokens: two GEMV kernels."""
