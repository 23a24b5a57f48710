"""The engine, which owns the weights, gradients and optimizer state, and takes training steps."""
