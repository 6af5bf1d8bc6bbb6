"""Connections, whatever is spoken on them.

Every listening socket belongs to an `acceptor.Acceptor`, so one piece of code bounds what
clients can cost: how many connections they hold, for how long, and how fast they come. The
control socket, the status page, SERVERPORT and the `event_port` differ only in their `Caps`.

A `link.Link` carries frames over a connection, plain or inside `tls`. Plain is safe only where it
stays on this machine: `addresses` knows loopback by its name, and `interfaces` asks the kernel
about any other address. `backoff` says how long to wait after failures, here and everywhere else.

The scheduler and the client commands use `addresses` and `backoff` without loading trio, so
this module imports nothing.
"""
