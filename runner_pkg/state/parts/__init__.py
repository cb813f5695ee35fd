"""The parts of a run that have state. Each one saves and restores its own keys."""
