"""The order of the samples, and their way from a source to a device."""
