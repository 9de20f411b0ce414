"""The training commands, and what they share."""
