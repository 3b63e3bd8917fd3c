"""Self-play training: networks, the trainer, checkpointed runs, and matches.

Shapes, throughout this package: A actions, P players, B batch, T time steps.
"""

from jmcts.planning.agents import RandomAgent
from jmcts.training.batch import Batch, Outputs
from jmcts.training.config import Config
from jmcts.training.datasets.dataset import Dataset
from jmcts.training.datasets.generation import generate_dataset
from jmcts.training.errors import RunError, StopTraining
from jmcts.training.evaluation import Match, match
from jmcts.training.learner import Learner, LearnerState
from jmcts.training.loading import load, load_config
from jmcts.training.loop import train
from jmcts.training.losses import compute_loss, compute_policy_loss, compute_value_loss
from jmcts.training.matches.tournament import RoundRobin, Standing, round_robin
from jmcts.training.networks import MLP, GatedMLP, PooledResNet, ResNet
from jmcts.training.presets import preset
from jmcts.training.q_learning import QLearner, QState
from jmcts.training.self_play import Trajectory, openings
from jmcts.training.trainer import Trainer, TrainState

__all__ = [
    "MLP",
    "Batch",
    "Config",
    "Dataset",
    "GatedMLP",
    "Learner",
    "LearnerState",
    "Match",
    "Outputs",
    "PooledResNet",
    "QLearner",
    "QState",
    "RandomAgent",
    "ResNet",
    "RoundRobin",
    "RunError",
    "Standing",
    "StopTraining",
    "TrainState",
    "Trainer",
    "Trajectory",
    "compute_loss",
    "compute_policy_loss",
    "compute_value_loss",
    "generate_dataset",
    "load",
    "load_config",
    "match",
    "openings",
    "preset",
    "round_robin",
    "train",
]
