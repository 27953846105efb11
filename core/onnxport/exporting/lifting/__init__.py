"""Turns a model's Python loops and branches into regions of its graph, which become Loop and If.

The functions that hold them are compiled again (`syntax`), so that each block is a closure and each
test goes through `hooks`. A lifted loop is then traced for one turn that stands for all, and a
lifted branch for both sides (`regions`). The trace stays flat: `marks` show where a region begins
and ends, and `graph.regions` folds the nodes between them into a body.
"""
