"""Adapters from neural network libraries to evaluators and losses."""
