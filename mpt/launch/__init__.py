"""Starting torchrun, watching its workers, and saying how they ended. No torch."""
