"""The commands that export nothing: `inspect`, `bench` and `doctor`."""
