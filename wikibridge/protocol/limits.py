"""How much a peer may send.

The numbers are chosen together: a job's processors times any size or duration, and a size
summed over every node, fit in a signed 64-bit integer.
"""

MAX_FRAME = 99_999_999
"""All that the header can express."""
MAX_HANDSHAKE_FRAME = 1024
MAX_CLOCK_SKEW = 3600

MAX_ID_LENGTH = 255
MAX_HOSTS = 2**17
"""Names that the ranges in one list may stand for."""
MAX_REQUESTS = 2**14

MAX_COUNT = 2**22
"""Tasks, nodes or processors of a job, and processors or slots of a node."""
MAX_SIZE = 2**36
"""Megabytes, or units of a generic resource."""
MAX_DURATION = 2**32
MAX_TIME = 2**37
MAX_TOTAL = 2**54
"""Counters that are only added up, such as processor seconds."""
MAX_REAL = 1e9
