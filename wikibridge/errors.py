"""The root of the errors that are somebody's mistake rather than a bug."""


class WikibridgeError(Exception):
    """A failure whose message is all that a user needs; it is shown without a traceback."""
