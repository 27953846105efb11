"""Measures answers against the truth: reads labelled data, and computes each task's metrics."""
