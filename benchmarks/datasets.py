"""A Connect Four value network from a dataset of rollout search, beside rollouts themselves."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.commands import run_jmcts
from benchmarks.markdown import print_row, print_table_header

SELFPLAY_COMMAND = (
    "selfplay connect-four --simulations 200 --positions 100000 --target-lambda 0.75 "
    "--max-opening-moves 14 --out data"
)
TRAIN_COMMAND = (
    "train connect-four --dataset data --head value --iterations 30 --batch-size 512 "
    "--num-updates 16 --network mlp --width 160 --num-blocks 2 --optimizer muon "
    "--learning-rate 6e-3 --opponents --out value"
)
MATCH_COMMAND = "match connect-four value uct --rule uct --simulations 50 --games 1000"
EVAL_COMMAND = "eval connect-four --positions solved.csv --simulations 50"
EVAL_OPTIONS = {
    "UCT with rollouts": "--rule uct",
    "UCT with the value network": "--rule uct --run value",
    "PUCT with the value network": "--rule puct --run value",
}


def report_value_network(solved_positions: Path | None, seed_count: int = 3) -> None:
    """Prints the network's losses and score, and each search's mistakes on solved positions."""
    with tempfile.TemporaryDirectory() as directory:

        def read_report(command: str) -> dict:
            return json.loads(run_jmcts(directory, f"{command} --json").stdout)

        position_count = read_report(SELFPLAY_COMMAND)["positions"]
        metrics = read_report(TRAIN_COMMAND)
        match = read_report(MATCH_COMMAND)
        low, high = match["score_interval"]
        title = f"A value network fitted to {position_count:,} positions from rollout UCT"
        print_table_header(title, "loss", "held-out loss", "score against rollouts")
        print_row(
            f"{metrics['value_loss']:.3f}",
            f"{metrics['held_out_value_loss']:.3f}",
            f"{match['score']:.1%} ({low:.1%} to {high:.1%})",
        )
        if solved_positions is None:
            print("\nPass --positions FILE to also count mistakes on solved positions.")
            return

        Path(directory, "solved.csv").symlink_to(solved_positions.resolve())
        title = f"Mistakes with 50 simulations, over {seed_count} seeds"
        print_table_header(title, "search", "mean", "minimum", "maximum")
        for name, options in EVAL_OPTIONS.items():
            rates = [
                read_report(f"{EVAL_COMMAND} {options} --seed {seed}")["mistake_rate"]
                for seed in range(seed_count)
            ]
            summary = (statistics.mean(rates), min(rates), max(rates))
            print_row(name, *(f"{rate:.1%}" for rate in summary))
