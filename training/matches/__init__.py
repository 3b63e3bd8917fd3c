"""Ratings from many matches: round robins, and the evaluation of a run in progress."""
