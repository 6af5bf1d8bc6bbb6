"""The daemon's side of a Wiki connection: it asks, and mirrors the manager's records.

`remote` holds what both adapters share. A poll asks for nodes and for jobs, and gives each
listing to a `mirror`, which compares records as bytes and parses only those that changed. Most
polls ask only for recent changes, from a time that the `cursor` chooses. Such a poll cannot show
what has vanished, so a failure, a step of the clock or mere age makes the next one full.

`classic` sends each request through the `dialler`, on a connection of its own; one that times out
is left to `draining`. `inbound` waits for the `listener` to admit its manager, and then sends
requests down the `channel`, many at a time. Pilot workers come in through the same listener.
"""
