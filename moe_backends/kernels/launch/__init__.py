"""What runs on the host: the launcher, the platform protocol, tiles, tuning tables and streams."""
