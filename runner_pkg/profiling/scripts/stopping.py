"""Ending a script early."""


class EnoughSteps(SystemExit):
    """Raised inside the script's loop. `except Exception` lets it pass, and the status is 0."""
