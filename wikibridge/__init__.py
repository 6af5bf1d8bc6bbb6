"""A batch scheduler that replaces Maui and speaks its Wiki protocol."""
