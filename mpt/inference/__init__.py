"""Using a trained model: `mpt eval`, `mpt predict` and `mpt chat`."""
