"""The work behind `lanec convert`."""
