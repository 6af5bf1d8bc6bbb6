"""Requests from commands, and their answers.

A command sends one request on one connection (`messages`), and `server` answers it for a caller
whose user id somebody else vouches for. On a Unix socket that is the kernel. On SERVERPORT it is
MUNGE (`munge`), and `network` puts that check in front of the same conversation.
"""
