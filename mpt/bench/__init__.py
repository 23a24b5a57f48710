"""Measuring precisions, policies and other trainers."""
