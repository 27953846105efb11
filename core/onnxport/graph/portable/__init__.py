"""Rules that write in common operators what some runtimes lack or get wrong."""
