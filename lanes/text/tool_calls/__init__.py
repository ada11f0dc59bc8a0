"""Tool calls: how a model writes them, its prompt, their grammar and their parser."""
