"""A run on disk: its files, and how they are written and checked."""
