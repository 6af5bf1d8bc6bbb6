"""The manager's side of a Wiki connection: any adapter, answering a scheduler."""
