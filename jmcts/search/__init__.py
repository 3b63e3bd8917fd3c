"""The search algorithm: one loop and its four phases."""
