"""What a record holds: its fields, its labels, and the layouts that mpt knows."""
