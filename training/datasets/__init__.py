"""Datasets of positions: their generation, their files, and fitting a network to them."""
