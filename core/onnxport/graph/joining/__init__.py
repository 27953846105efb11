"""Joins the graphs of several paths through a model into one graph with If nodes.

`weight_pool` stores equal weights once, and `expressions` does the same for equal nodes. `choices`
merges two paths so that only what differs depends on the condition, and `writing` turns the result
back into ONNX.
"""
