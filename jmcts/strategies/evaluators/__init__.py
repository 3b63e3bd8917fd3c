"""Evaluators: the value and the prior of a leaf."""

from jmcts.strategies.evaluators.network import Network, ValueNetwork
from jmcts.strategies.evaluators.rollout import Rollout

__all__ = ["Network", "Rollout", "ValueNetwork"]
