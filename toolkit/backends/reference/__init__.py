"""Plain numpy, with products in wide types: what the other devices are checked against."""
