"""Mixed-precision PyTorch training on devices that don't match."""
