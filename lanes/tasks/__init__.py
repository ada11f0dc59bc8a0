"""Tasks other than continuing text: embedding, reranking, speech and images."""
