"""What a `Trainer` is made of: its settings, its loss and its optimiser step."""
