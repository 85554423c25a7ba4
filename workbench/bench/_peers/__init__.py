"""The other tools that we measure beside."""
