"""A whole decoding step of a few sequences as one kernel, for 16-bit weights on sm_90. `step` is the place to start."""
