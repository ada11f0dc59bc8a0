"""The forms in which recurrent state trains on all rows at once, derived from its update for one token."""
