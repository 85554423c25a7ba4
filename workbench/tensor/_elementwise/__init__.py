"""What lies behind `tensor.elementwise`: from a Python formula to a kernel and a loop."""
