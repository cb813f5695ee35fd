"""Pure functions of saved files. Nothing here imports torch."""
