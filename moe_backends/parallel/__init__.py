"""A layer on many ranks. Only this package uses `torch.distributed`."""
