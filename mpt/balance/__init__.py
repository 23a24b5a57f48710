"""El Che and batch splitting, as pure arithmetic. No torch."""
