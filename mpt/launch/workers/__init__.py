"""Starting, polling and killing one host's worker processes."""
