"""What every package that runs work shares: arrays, memory, streams, the order of work, and recordings."""
