"""Entry points: whole searches and episodes."""
