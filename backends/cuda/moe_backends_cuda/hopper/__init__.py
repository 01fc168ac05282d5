"""The native grouped GEMM for sm_90, in CUDA C++ on CUTLASS. Start reading at `source/gemm.cu`."""
