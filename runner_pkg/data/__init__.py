"""Batches, and the loaders that make them: where they stand, and how to get there again."""
