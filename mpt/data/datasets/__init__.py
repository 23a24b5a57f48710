"""Arrays, and the Datasets and collate functions that users write."""
