"""The `gpu` section's worker pool and report. The workers use the CPU."""

import json
import os
import pickle

import numpy as np
import pytest

from benchmarks import gpu
from benchmarks.gpu.pool import CaseResult
from benchmarks.gpu.worker import Compilation, DeviceInfo, Timing
from benchmarks.programs import Program, SearchOutputs
from benchmarks.selection import CaseSelectionError, select_cases

pytestmark = pytest.mark.compile_bound


@pytest.fixture(autouse=True)
def use_cpu_in_workers(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def build_increment():
    return Program(lambda x: SearchOutputs(x, x, x + 1), (np.array([[1, 2]]),))


def raise_error():
    raise RuntimeError("the builder failed")


def exit_process():
    os._exit(1)


def create_result(sizes, side, seconds, visits=((1, 1), (2, 0)), group="puct"):
    case = gpu.Case(group, sizes, side, build_increment)
    return CaseResult(case, Compilation(seconds, 10**6), Timing(seconds, 3, np.array(visits)))


def test_a_failed_case_does_not_lose_the_others():
    # The only worker holds the first case's executable when the third case ends the process.
    builders = [build_increment, raise_error, exit_process, build_increment]
    cases = [gpu.Case("puct", (1, 1, 1), "MCTS", build) for build in builders]
    streamed_results = []
    with gpu.WorkerPool(1) as pool:
        results = pool.measure_cases(cases, streamed_results.append)
    assert len(streamed_results) == 4
    assert "the builder failed" in results[1].error
    assert "exited during compile_case" in results[2].error
    for result in (results[0], results[3]):
        assert result.timing.visits.tolist() == [[2, 3]]
        assert result.timing.call_count >= 3


def test_section_measures_the_selected_case_and_writes_json_lines(tmp_path, capsys):
    output_path = tmp_path / "results.jsonl"
    gpu.run_section("on_cpu", command_buffers=True, output_path=output_path, worker_count=1)
    (record,) = map(json.loads, output_path.read_text().splitlines())
    assert record["name"] == "rollouts/1x32/MCTS_on_cpu"
    assert record["error"] is None
    assert record["command_buffers"]
    assert 0 < record["median_seconds"] < record["compile_seconds"]
    assert "| 1, 32 | MCTS_on_cpu |" in capsys.readouterr().out


def test_report_compares_each_side_with_its_baselines(capsys):
    failed_case = gpu.Case("puct", (2, 2, 2), "mctx_compat", raise_error)
    results = [
        create_result((2, 2, 2), "MCTS", 1),
        create_result((2, 2, 2), "mctx", 2),
        CaseResult(failed_case, error="Traceback\nRuntimeError: out of memory\n"),
        create_result((2, 4, 2), "MCTS", 1, visits=((1, 1), (1, 1))),
        create_result((2, 4, 2), "mctx", 8),
        create_result((2, 8, 2), "MCTS", 1),
        create_result((2, 2), "mctx", 6, group="go_9x9"),
        create_result((2, 2), "from_pgx", 3, group="go_9x9"),
        create_result((2, 2), "model_alone", 2, group="go_9x9"),
        create_result((4096, 200), "MCTS", 0.2, group="rollouts"),
    ]
    gpu.print_report(DeviceInfo("gpu", "H100", "0.11.2"), results)
    report = capsys.readouterr().out
    assert "| PUCT | 2, 2, 2 | 1,000.00 / 2,000.00 | 2.0x | all |" in report
    assert "| 8.0x | 1 of 2 |" in report
    assert "| PUCT | 2, 8, 2 | 1,000.00 / - | - | - |" in report
    assert "PUCT, MCTS: 4.0x mctx (geometric mean of 2), lowest 2.0x" in report
    assert "from_pgx: 2.0x mctx, 1.500x the time of the env and network" in report
    assert "4.1M at batch size 4,096" in report
    assert "`puct/2x2x2/mctx_compat`: RuntimeError: out of memory" in report


@pytest.mark.parametrize("cases", [gpu.GPU_CASES, gpu.CPU_CASES], ids=["gpu", "cpu"])
def test_cases_are_picklable_and_uniquely_named(cases):
    assert len({case.name for case in pickle.loads(pickle.dumps(cases))}) == len(cases)


@pytest.mark.parametrize(("pattern", "message"), [("chess", "matches none"), ("(", "is invalid")])
def test_a_pattern_that_selects_nothing_is_rejected(pattern, message):
    with pytest.raises(CaseSelectionError, match=message):
        select_cases(gpu.GPU_CASES, pattern)
