"""Writing files safely, and locking a folder."""
