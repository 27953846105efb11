"""Compares the answers that a file's steps give on raw files with the framework's own."""
