"""The Poseidon2 hash of the Quantus network, with a search kernel of its own."""
