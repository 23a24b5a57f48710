"""Turning the statistics of each step into events, warnings and profiles."""
