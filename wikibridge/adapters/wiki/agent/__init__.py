"""The manager's side of a Wiki connection: any adapter, answering a scheduler.

The `service` polls its adapter when asked or when the adapter has news, and writes each changed
node or job once into `records`, from which both queries and pushes are served. Commands go to
the adapter in the order received, and one lock keeps replies and pushes in order.

`connections` carries that either way: as a classic server, or through `dial` to a daemon, dialling
again with back-off. The adapter runs on while no scheduler is connected.
"""
