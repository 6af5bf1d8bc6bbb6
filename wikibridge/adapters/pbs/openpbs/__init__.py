"""OpenPBS, whose nodes are vnodes and whose tasks are chunks.

The server defines each resource's type (`definitions`), and that decides what a chunk's request
(`requests`) and a vnode's value (`vnodes`) mean: an amount to consume, or a feature to match.
The scheduler places chunks by the job's `Layout`; `exec_vnode` writes the result as the server
takes it, and reads it back. No command confirms one of the `reservations` or takes a very long
list of vnodes, so those go through the server's C `library`.
"""

from wikibridge.adapters.pbs.openpbs.flavour import OpenPbs

__all__ = ["OpenPbs"]
