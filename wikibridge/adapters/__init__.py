"""Resource managers, each behind the interface in `wikibridge.adapters.base`."""
