"""Holds the answers that a file's steps give on raw files to the framework's own."""
