"""Reading the files that users give, within limits, and writing ours safely."""
