"""Checks a verified file on the runtimes that the user ships."""
