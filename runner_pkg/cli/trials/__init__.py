"""Short runs that stand in for a real one. None of them touches its checkpoints."""
