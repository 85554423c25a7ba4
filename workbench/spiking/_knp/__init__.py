"""KNP's network files, a variant of SONATA."""
