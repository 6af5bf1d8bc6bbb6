"""What can be set. Each parameter is one annotated field of a settings type."""
