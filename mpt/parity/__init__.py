"""Checks of each backend and precision against a float64 reference."""
