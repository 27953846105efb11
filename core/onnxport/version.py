__version__ = "0.1.0"
API_VERSION = 1
"""Of the hooks. A plugin may state the one that it was written for, under the same name."""
