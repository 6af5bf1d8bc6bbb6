"""Today's Slurm, driven through its commands. Jobs wait behind a licence: the gate."""

from wikibridge.adapters.slurm.adapter import SlurmAdapter, create

__all__ = ["SlurmAdapter", "create"]
