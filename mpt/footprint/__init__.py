"""Measuring a model for the memory planner without its weights, and holding a worker to its cap."""
