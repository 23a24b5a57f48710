"""The run folder, its events, and the reports made from them. No torch."""
