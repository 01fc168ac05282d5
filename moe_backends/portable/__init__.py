"""The plain-PyTorch backend. It runs on any device, supports autograd, and is the default on a CPU."""
