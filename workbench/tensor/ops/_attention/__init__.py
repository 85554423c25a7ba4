"""Choosing and launching attention's kernels. `methods` has the table, and each other module launches one method."""
