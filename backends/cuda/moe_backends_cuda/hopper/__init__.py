"""The grouped GEMM for sm_90, in CUDA C++ on CUTLASS. `source/gemm.cu` is its outline."""
