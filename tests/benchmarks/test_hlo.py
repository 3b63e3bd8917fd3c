"""The HLO parser, on a small module in the syntax of XLA's GPU compiler."""

import pytest

from benchmarks.kernels import hlo

MODULE = """HloModule jit_search, is_scheduled=true

%fused_read (table: f32[100,8], row: s32[]) -> f32[1,8] {
  %table = f32[100,8]{1,0} parameter(0)
  %row = s32[] parameter(1)
  %negated = f32[100,8]{1,0} negate(%table)
  ROOT %slice = f32[1,8]{1,0} dynamic-slice(%negated, %row), dynamic_slice_sizes={1,8}
}

%fused_write (table: f32[800], rows: s32[4,1], values: f32[4]) -> f32[100,8] {
  %table = f32[800]{0} parameter(0)
  %rows = s32[4,1]{1,0} parameter(1)
  %values = f32[4]{0} parameter(2)
  %scatter = f32[800]{0} scatter(%table, %rows, %values), to_apply=%add
  ROOT %bitcast = f32[100,8]{1,0} bitcast(%scatter)
}

%condition (carry: (s32[], f32[100,8])) -> pred[] {
  %carry = (s32[], f32[100,8]{1,0}) parameter(0)
  %limit = s32[] constant(10)
  ROOT %compare = pred[] compare(%carry#0, %limit), direction=LT
}

%worker_body (flags: pred[16]) -> pred[16] {
  %flags = pred[16]{0} parameter(0)
  ROOT %invert = pred[16]{0} not(%flags)
}

%descent_body (carry: (s32[], f32[100,8])) -> (s32[], f32[100,8]) {
  %carry = (s32[], f32[100,8]{1,0}) parameter(0)
  %read = f32[1,8]{1,0} fusion(%carry#1, %carry#0), kind=kLoop, calls=%fused_read
  ROOT %result = (s32[], f32[100,8]{1,0}) tuple(%carry#0, %carry#1)
}

%empty_branch (flags: pred[16]) -> pred[16] {
  ROOT %flags = pred[16]{0} parameter(0)
}

%simulation_body (carry: (s32[], f32[100,8])) -> (s32[], f32[100,8]) {
  %carry = (s32[], /*index=1*/f32[100,8]{1,0}) parameter(0)
  %table = f32[100,8]{1,0} get-tuple-element(%carry), index=1
  %flags = pred[16]{0} constant({...})
  %copy.1 = f32[100,8]{1,0} copy(%carry#1), metadata={op_name="jit(search)/while(body)"}
  %write = f32[100,8]{1,0} fusion(%table), kind=kInput, calls=%fused_write
  %workers = pred[16]{0} while(%flags), condition=%condition, body=%worker_body, TRIPS(4)
  %choice = pred[16]{0} conditional(%flags), branch_computations={%empty_branch, %worker_body}
  ROOT %descent = (s32[], f32[100,8]{1,0}) while(%carry), condition=%condition, body=%descent_body
}

ENTRY %main (carry: (s32[], f32[100,8])) -> (s32[], f32[100,8]) {
  %carry = (s32[], f32[100,8]{1,0}) parameter(0)
  %called = pred[] call(%carry), to_apply=%condition
  %setup = (s32[], f32[100,8]{1,0}) while(%carry), condition=%condition, body=%descent_body
  ROOT %search = s32[] while(%carry), condition=%condition, body=%simulation_body, TRIPS(10)
}
"""


@pytest.fixture(scope="module")
def entry():
    text = MODULE
    for trip_count in (4, 10):
        attribute = f'backend_config={{"known_trip_count":{{"n":"{trip_count}"}}}}'
        text = text.replace(f"TRIPS({trip_count})", attribute)
    return hlo.parse_module(text)


def test_only_a_data_dependent_loop_launches_its_condition(entry):
    setup, search = entry.loops
    assert setup.trip_count is None
    assert [kernel.name for kernel in setup.body.kernels] == ["read", "compare"]
    assert search.trip_count == 10
    assert [kernel.name for kernel in search.body.kernels] == ["copy.1", "write"]


def test_fixed_loops_count_every_trip_and_data_dependent_loops_count_one(entry):
    # The body, four workers, the costlier branch, and one trip of the descent.
    kernels_per_simulation = 2 + 4 + 1 + 2
    # The called computation, and one trip of the setup loop.
    assert hlo.count_kernels(entry) == (10 * kernels_per_simulation, 1 + 2)


def test_host_synchronizations_outside_fixed_loops_are_not_counted(entry):
    assert hlo.count_data_dependent_loops(entry) == 1
    assert hlo.count_conditionals(entry) == 1


def test_slices_and_scatters_access_only_their_rows(entry):
    body = entry.loops[1].body
    copy, write = body.kernels
    read = body.loops[1].body.kernels[0]
    assert copy.bytes_accessed == 2 * 3200
    assert write.bytes_accessed == 16 + 16 + 16  # indices and values read, values written
    assert read.bytes_accessed == 32 + 4 + 32  # row and index read, row written


def test_verbose_outline_lists_names_and_shapes(entry):
    outline = hlo.format_block(entry, verbose=False)
    assert "\n  loop of 10 trips: 2 kernels, 1 copies" in outline
    assert "\n    data-dependent loop: 2 kernels" in outline
    assert "f32" not in outline
    assert "- copy.1 (6 KB) f32[100,8]" in hlo.format_block(entry)


def test_text_without_an_entry_is_rejected():
    with pytest.raises(ValueError, match="ENTRY"):
        hlo.parse_module(MODULE.replace("ENTRY ", ""))
