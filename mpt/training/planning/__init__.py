"""Deciding which worker trains on which samples."""
