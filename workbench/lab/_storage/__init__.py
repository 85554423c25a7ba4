"""A run on disk: its files, how they are written, and how two runs are told to be the same."""
