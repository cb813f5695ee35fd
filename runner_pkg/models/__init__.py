"""The model with what trains it, and running it outside a step."""
