"""`jmcts selfplay`: writes a dataset of self-play positions."""

import sys
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from jmcts.cli import devices
from jmcts.cli.config_options import get_overrides, make_config_options, use_setting_names
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.options import OptionalInt
from jmcts.cli.output import make_progress_bar
from jmcts.cli.search_options import SearchOptions
from jmcts.training.datasets.generation import (
    GENERATION_SETTINGS,
    MAX_POSITIONS,
    DatasetGenerator,
    build_generation_config,
)
from jmcts.training.datasets.shards import ShardWriter
from jmcts.training.signals import defer_signals
from jmcts.utils.validation import validate_int

if TYPE_CHECKING:

    class GenerationOptions:
        """A dataclass with one optional field for each of `GENERATION_SETTINGS`."""

else:
    GenerationOptions = make_config_options("GenerationOptions", GENERATION_SETTINGS)


def run_command(
    environment: EnvOptions,
    search: SearchOptions,
    config: GenerationOptions,
    out: Path,
    positions: int = 100_000,
    shard_size: OptionalInt = None,
    json: bool = False,
) -> None:
    """Write self-play positions with policy, Q and value targets, as .npz files.

    Args:
        environment: The environment.
        search: The search that plays every move.
        config: Overrides of the env's preset.
        out: A new or empty directory.
        positions: The number of positions.
        shard_size: The number of positions in each file (65,536, or as many as fit in 64 MB).
        json: Print the numbers of positions and shards as JSON.

    Raises:
        ValueError: If an option is invalid, or the env or a search gives NaN or infinity.
        OSError: If `out` contains files, or cannot be written.
    """
    validate_int("--positions", positions, maximum=MAX_POSITIONS)
    if shard_size is not None:
        validate_int("--shard-size", shard_size)
    writer = ShardWriter(out)
    settings = get_overrides(config)
    with use_setting_names(settings):
        num_games = build_generation_config(environment.build_env(), positions, settings).num_games

    with devices.use_fastest_device(
        tree_count=num_games * search.trees, uses_network=search.run is not None
    ):
        mesh = devices.make_mesh(num_games)
        generator = DatasetGenerator(
            search.make_key(),
            search.build_search(environment.build_env()),
            positions,
            mesh,
            settings,
        )
        devices.print_device(mesh)
        try:
            _write_shards(generator, writer, shard_size)
        except BaseException:
            if writer.shard_count:
                print(f"Stopped. {_format_summary(writer, out)}", file=sys.stderr, flush=True)
            raise

    if json:
        print(dumps({"positions": writer.position_count, "shards": writer.shard_count}))
    else:
        print(_format_summary(writer, out))


def _write_shards(generator: DatasetGenerator, writer: ShardWriter, shard_size: int | None) -> None:
    """After SIGINT or SIGTERM, the finished episodes become the last shard."""
    with defer_signals() as pending_signal, make_progress_bar() as progress_bar:
        task = progress_bar.add_task("compiling", total=generator.num_positions)

        def report_progress(move_count: int) -> bool:
            position_count = min(move_count, generator.num_positions)
            progress_bar.update(task, completed=position_count, description="positions")
            return not pending_signal.number

        for shard in generator.generate_parts(shard_size, report_progress):
            writer.write_shard(shard)


def _format_summary(writer: ShardWriter, directory: Path) -> str:
    noun = "shard" if writer.shard_count == 1 else "shards"
    return (
        f"Saved {writer.position_count:,} positions in {writer.shard_count:,} {noun} in {directory}"
    )
