"""Load a config, check it, and say the fix."""
