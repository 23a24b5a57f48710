"""A causal language model's own loss and gradients, in less time and memory than its plain forward pass."""
