"""What a run must keep to resume: checkpoints, random state and the place in the data."""
