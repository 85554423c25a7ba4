"""What lies behind `tensor.remembered`: making a call again without checking and planning it again."""
