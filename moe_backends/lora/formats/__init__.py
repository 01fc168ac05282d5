"""Reading and writing adapter files: their tensor names, their shapes and adapter_config.json."""
