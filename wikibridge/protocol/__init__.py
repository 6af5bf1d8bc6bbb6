"""The Wiki protocol, with no I/O and no clock: bytes in, typed values out, and back.

From the wire inwards:

    frames       the length header, and a decoder for a stream of frames
    envelope     the classic connection's signature
    handshake    the inbound connection's mutual proof
    messages     typed requests, replies and pushes; `codec` turns them into payloads
    records      listings of raw records; `jobs` and `nodes` turn them into the model
    dialects     which peer wrote a listing, and how to read it

Import the module that you need. This one imports none, so that a program which only expands
host ranges does not pay for the others.
"""
