"""Spiking networks. `models` has the neurons; `floating` and `integer` have the loops that step them."""
