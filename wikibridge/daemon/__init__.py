"""The long-running scheduler: its loops, its store and its control socket."""
