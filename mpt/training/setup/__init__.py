"""What a worker does before its first step: build, check against the others, and measure."""
