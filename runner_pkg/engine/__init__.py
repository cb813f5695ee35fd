"""What runs a training: its start, its hooks, its saves, its stops and its end."""
