"""From a plugin's description of the inputs to arrays of any size."""
