"""Running one training against another, for `verify`, `tune` and `drill`."""
