"""The ways to hold a model's weights, gradients and optimizer state on the workers."""
