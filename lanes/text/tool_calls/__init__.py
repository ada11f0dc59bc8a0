"""Tool calls: how a model writes them, its prompt, their grammar and their parser. `use.ToolUse` is the way in."""
