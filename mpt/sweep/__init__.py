"""`mpt sweep`: every combination of some config values, one trial on each device at a time. No torch."""
