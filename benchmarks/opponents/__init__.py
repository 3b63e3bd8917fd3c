"""Othello matches between a trained run and other programs."""
