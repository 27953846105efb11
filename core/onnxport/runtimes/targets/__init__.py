"""The runtimes that users ship on. Each is a plugin, and runs in a child process."""
