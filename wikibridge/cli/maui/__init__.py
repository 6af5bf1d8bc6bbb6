"""Maui's client commands, with its options and layouts. Each asks the daemon and prints."""
