"""int8: equalizing channels, rounding weights, and writing the graph that holds them."""
