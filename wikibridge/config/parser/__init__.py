"""Turns the text of maui.cfg into typed settings, or into messages that name the line."""
