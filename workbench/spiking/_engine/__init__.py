"""What runs a network: its numbering, its layout in memory, and the host's side of the CPU and GPU loops."""
