"""What the compilers need, and no kernel: workarounds, the precision of literals, snapshots of code and the cache."""
