"""What a `Trainer` is made of: its data and its optimiser step."""
