"""Generating text: requests, decoders and their caches."""
