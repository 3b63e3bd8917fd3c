"""The exceptions of training runs."""


class RunError(ValueError):
    """A run cannot be opened or continued. Its saved checkpoints are intact."""


class StopTraining(Exception):
    """A callback raises this to end its run. The run is saved, and `train` returns normally."""
