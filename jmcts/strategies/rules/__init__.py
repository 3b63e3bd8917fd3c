"""Rules: which action to try, which to play, and what the policy target is."""

from jmcts.strategies.rules.gumbel import Gumbel
from jmcts.strategies.rules.puct import PUCT
from jmcts.strategies.rules.uct import UCT

__all__ = ["PUCT", "UCT", "Gumbel"]
