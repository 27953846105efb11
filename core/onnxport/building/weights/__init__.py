"""The one weights loader."""
