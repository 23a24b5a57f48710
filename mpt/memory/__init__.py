"""Measuring a model without its weights, planning how it will fit, and holding a worker to its cap."""
