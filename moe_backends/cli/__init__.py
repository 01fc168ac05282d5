"""What each command of `moe-backends` does. Their options are declared in the module `moe_backends_command`."""
