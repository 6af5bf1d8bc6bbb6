"""Requests from commands on this host, over Unix sockets that know the caller."""
