"""From text and conversations to cached tokens, and from those to batches."""
