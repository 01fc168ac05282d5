"""The kernels' host side: the launcher, the platform protocol, tile configs, tuning tables and streams."""
