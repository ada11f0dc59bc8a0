"""The `.step` front end."""
