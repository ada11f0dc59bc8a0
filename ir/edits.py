"""What lanes must know of edited intermediates. `passes/edits.py` adds the edits to a graph.

An edit of a value is two arrays of its shape, stacked: a mode for each element, and an operand. Each value has one
edit for all positions. A pool, which all values share, holds those that take its place for a span of positions.
"""

EDIT_STEP = "load_edits"  # it takes the pool's spans and rows, then an edit for each value, under its name and `GIVEN`
GIVEN = ".edit.new"
KEEP, ADD, REPLACE = 0, 1, 2  # the modes
