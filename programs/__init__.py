"""The bundled `.step` programs."""
