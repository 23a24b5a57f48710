"""A worker: set-up, the loop, one step, and validation."""
