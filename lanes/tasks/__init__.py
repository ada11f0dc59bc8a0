"""Tasks other than continuing text: embedding, ranking, beam search, speech and images."""
