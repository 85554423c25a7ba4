"""From a Python function to a variant that is loaded on a GPU."""
