"""Exceptions whose message is written for the user. The command line prints them without a traceback."""


class AllmError(Exception):
    """An error that the user can correct. The message gives the cause and the remedy."""


class AudioError(AllmError):
    """One input cannot be decoded. It is reported in that input's result, and the other inputs are still scored."""
