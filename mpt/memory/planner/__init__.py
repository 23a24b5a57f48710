"""Memory estimates, and the choice of how the workers hold the model. Pure arithmetic, without torch."""
