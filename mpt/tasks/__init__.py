"""What a model is trained to do: its encoding of records, its loss and its metrics."""
