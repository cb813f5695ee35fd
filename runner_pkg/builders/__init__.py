"""Turn the parts of a config into objects."""
