"""The error for a run that is set up wrongly."""


class CannotRun(Exception):
    """No case is to blame. The message names the cause and the mend."""
