"""Plumbing that knows nothing about models: files, child processes and the run's context."""
