"""Data to train or evaluate on: reading it, turning it into tokens, and cutting those into batches."""
