"""Atomic saves, verified loads, and export."""
