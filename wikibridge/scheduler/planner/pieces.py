"""A booking has a piece on each of its nodes. The planner keeps pieces as a matrix's columns."""

import numpy as np

from wikibridge.scheduler.arrays import Ints

NODE, START, END, OWNER, PRIVATE, AMOUNTS = range(6)
"""The rows. From the last on, there is one for each resource."""


def apply_to(level: Ints, pieces: Ints, operation: np.ufunc) -> None:
    """Add the pieces' amounts to their nodes in `level`, or take them off."""
    for resource in range(len(level)):
        operation.at(level[resource], pieces[NODE], pieces[AMOUNTS + resource])
