"""Vendor-neutral Triton kernels. A backend supplies a `Platform` and gets routing and experts."""
