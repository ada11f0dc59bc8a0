"""The speech scheme `whisper`: its special tokens, generation config and temperature fallback."""
