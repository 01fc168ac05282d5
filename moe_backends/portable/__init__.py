"""The plain-PyTorch backend: any device, with gradients. The default on a CPU."""
