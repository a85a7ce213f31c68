"""`fit`'s training loop: rounds of steps, the stopping rule and checkpoints."""
