"""The one decode loop, with continuous batching, a prefix cache, speculative decoding and beam search."""
