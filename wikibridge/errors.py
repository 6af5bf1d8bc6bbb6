"""The root of the errors that are somebody's mistake rather than a bug."""


class WikibridgeError(Exception):
    """A failure whose message is all that a user needs; it is shown without a traceback."""


class ManagerError(WikibridgeError):
    """The manager cannot be read now. What it reported before still stands."""


class UnfitManagerError(WikibridgeError):
    """The manager cannot work with these settings until an administrator changes something."""


class StoreError(WikibridgeError):
    """Stored state cannot be read or written."""
