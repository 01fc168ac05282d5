"""The `moe-backends` command."""
