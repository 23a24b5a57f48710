"""The sample order, loading, and file sources."""
