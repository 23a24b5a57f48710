"""Experiment trackers, which read a run's events and send them elsewhere."""
