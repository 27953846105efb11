"""Runs the stages in order. `stages.export_model` is the place to start reading."""
