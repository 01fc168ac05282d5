"""The conformance kit: `moe-backends check`, or `pytest --pyargs moe_backends.testing`."""
