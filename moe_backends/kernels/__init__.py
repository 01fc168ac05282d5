"""Vendor-neutral Triton kernels. A backend supplies a `Platform` and gets routing and experts.

The kernels share these names. In a GEMM, M counts routes (token-expert pairs), N the projection's outputs and K its
reduction dimension. In shapes next to T, the token count, K is top-k instead. `P` is the `Projection`, and `TILE` its
`GemmConfig` or `GemvConfig`. Both are frozen dataclasses that are passed as compile-time constants. `PDL_WAIT` is
`Platform.pdl_wait`.
"""
