"""Reads the kernels and the loops of a program from its optimised GPU HLO.

    entry = parse_module(jax.jit(function).lower(*arguments).compile().as_text())
    print(format_block(entry))

A small kernel costs a few microseconds to launch whatever it computes, and a data-dependent loop
or conditional copies its predicate to the host, so these counts predict the time of a search.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NO_KERNEL_OPCODES = frozenset(
    {
        "add-dependency",
        "after-all",
        "bitcast",
        "constant",
        "get-tuple-element",
        "opt-barrier",
        "parameter",
        "tuple",
    }
)
_SLICING_OPCODES = frozenset({"dynamic-slice", "gather", "slice"})
_COMPUTATION_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*)")
_ARRAY_SHAPE = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Kernel(NamedTuple):
    """One launch on the device."""

    name: str
    opcode: str
    shape: str  # of the outputs, without layouts
    bytes_accessed: float  # an estimate of the bytes read and written, ignoring caches


@dataclasses.dataclass
class Block:
    """The kernels that run in sequence in the entry, one trip of a loop, or one branch."""

    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    loops: list[Loop] = dataclasses.field(default_factory=list)
    conditionals: list[list[Block]] = dataclasses.field(default_factory=list)


class Loop(NamedTuple):
    """A `while` instruction."""

    trip_count: int | None  # None if it depends on data
    body: Block  # with the condition's kernels, unless the trip count makes it unnecessary


class Cost(NamedTuple):
    """A sum over kernels, split by whether they are inside a loop with a known trip count.

    Such a loop counts all its trips, a data-dependent loop one trip, and a conditional its
    costliest branch.
    """

    inside_fixed_loops: float
    outside_fixed_loops: float


class _ArrayShape(NamedTuple):
    text: str
    byte_count: float


class _Instruction(NamedTuple):
    name: str
    opcode: str
    arrays: list[_ArrayShape]  # several for a tuple
    operands: list[tuple[str, int | None]]  # a name, and an index if it is a tuple's element
    attributes: str


# The instructions by name. The root is the last.
_Computation = dict[str, _Instruction]


def parse_module(text: str) -> Block:
    """Returns the entry computation of the HLO module `text`.

    Raises:
        ValueError: If `text` has no entry computation.
    """
    computations: dict[str, _Computation] = {}
    computation: _Computation = {}
    entry_name = None
    for line in text.splitlines():
        if header := _COMPUTATION_HEADER.match(line):
            computation = computations.setdefault(header[2], {})
            entry_name = header[2] if header[1] else entry_name
        elif match := _INSTRUCTION.match(line):
            computation[match[1]] = _parse_instruction(*match.groups())
    if entry_name is None:
        raise ValueError(f"text must be an HLO module with an ENTRY, got {text[:80]!r}")
    return _build_block(computations, [entry_name])


def count_kernels(block: Block) -> Cost:
    """Returns the number of kernel launches in `block`."""
    return _sum_kernels(block, lambda kernel: 1)


def count_bytes_accessed(block: Block) -> Cost:
    """Returns an estimate of the bytes that the kernels of `block` read and write."""
    return _sum_kernels(block, lambda kernel: kernel.bytes_accessed)


def count_data_dependent_loops(block: Block) -> int:
    """Returns how many data-dependent loops are inside the fixed loops of `block`."""
    blocks = _iterate_fixed_loop_blocks(block)
    return sum(loop.trip_count is None for inner in blocks for loop in inner.loops)


def count_conditionals(block: Block) -> int:
    """Returns how many conditionals are inside the fixed loops of `block`."""
    return sum(len(inner.conditionals) for inner in _iterate_fixed_loop_blocks(block))


def format_block(block: Block, verbose: bool = True, title: str = "entry", depth: int = 0) -> str:
    """Returns an outline of the loops. With `verbose`, it lists each kernel inside a loop."""
    indent = "  " * depth
    copy_count = sum(kernel.opcode == "copy" for kernel in block.kernels)
    megabytes = sum(kernel.bytes_accessed for kernel in block.kernels) / 1e6
    lines = [
        f"{indent}{title}: {len(block.kernels)} kernels, {copy_count} copies, {megabytes:.2f} MB"
    ]
    if verbose and depth:
        for kernel in block.kernels:
            kilobytes = kernel.bytes_accessed / 1e3
            lines.append(f"{indent}  - {kernel.name} ({kilobytes:,.0f} KB) {kernel.shape}")
    for loop in block.loops:
        is_fixed = loop.trip_count is not None
        loop_title = f"loop of {loop.trip_count} trips" if is_fixed else "data-dependent loop"
        lines.append(format_block(loop.body, verbose, loop_title, depth + 1))
    for branches in block.conditionals:
        for index, branch in enumerate(branches):
            lines.append(format_block(branch, verbose, f"conditional branch {index}", depth + 1))
    return "\n".join(lines)


def _sum_kernels(block: Block, get_weight: Callable[[Kernel], float]) -> Cost:
    costs = [Cost(0, sum(map(get_weight, block.kernels)))]
    for loop in block.loops:
        cost = _sum_kernels(loop.body, get_weight)
        costs.append(cost if loop.trip_count is None else Cost(loop.trip_count * sum(cost), 0))
    for branches in block.conditionals:
        costs.append(max((_sum_kernels(branch, get_weight) for branch in branches), key=sum))
    return Cost(*map(sum, zip(*costs, strict=True)))


def _iterate_fixed_loop_blocks(block: Block, is_inside: bool = False) -> Iterator[Block]:
    if is_inside:
        yield block
    for loop in block.loops:
        yield from _iterate_fixed_loop_blocks(loop.body, is_inside or loop.trip_count is not None)
    for branches in block.conditionals:
        for branch in branches:
            yield from _iterate_fixed_loop_blocks(branch, is_inside)


def _parse_instruction(name: str, shape: str, opcode: str, remainder: str) -> _Instruction:
    arrays = []
    for match in _ARRAY_SHAPE.finditer(shape):
        element_count = math.prod(int(size) for size in match[3].split(",") if size)
        arrays.append(_ArrayShape(match[0], element_count * int(match[2] or 8) / 8))
    operand_text, _, attributes = remainder.partition(")")
    operands = [
        (operand, int(index) if index else None)
        for operand, index in re.findall(r"%([\w.-]+)(?:#(\d+))?", operand_text)
    ]
    return _Instruction(name, opcode, arrays, operands, attributes)


def _get_called_names(instruction: _Instruction, *attribute_names: str) -> list[str]:
    names = []
    for attribute_name in attribute_names:
        if match := re.search(rf"\b{attribute_name}=(\{{.*?\}}|%[\w.-]+)", instruction.attributes):
            names += re.findall(r"%([\w.-]+)", match[1])
    return names


def _build_block(computations: dict[str, _Computation], names: list[str]) -> Block:
    block = Block()
    pending_names = list(names)
    while pending_names:
        computation = computations[pending_names.pop(0)]
        for instruction in computation.values():
            opcode = instruction.opcode
            if opcode == "while":
                block.loops.append(_build_loop(computations, instruction))
            elif opcode == "conditional":
                branch_names = _get_called_names(
                    instruction, "branch_computations", "true_computation", "false_computation"
                )
                block.conditionals.append([_build_block(computations, [n]) for n in branch_names])
            elif opcode in ("call", "async-start"):
                pending_names += _get_called_names(instruction, "to_apply", "calls")
            elif opcode not in _NO_KERNEL_OPCODES and not opcode.endswith("-done"):
                shape = ", ".join(array.text for array in instruction.arrays)
                byte_count = _estimate_kernel_bytes(computations, computation, instruction)
                block.kernels.append(Kernel(instruction.name, opcode, shape, byte_count))
    return block


def _build_loop(computations: dict[str, _Computation], instruction: _Instruction) -> Loop:
    if match := _TRIP_COUNT.search(instruction.attributes):
        return Loop(
            int(match[1]), _build_block(computations, _get_called_names(instruction, "body"))
        )
    names = _get_called_names(instruction, "body", "condition")
    return Loop(None, _build_block(computations, names))


def _estimate_kernel_bytes(
    computations: dict[str, _Computation], computation: _Computation, instruction: _Instruction
) -> float:
    """XLA's `cost_analysis` has only a total, with one trip of every loop, so it is not used."""
    if instruction.opcode != "fusion":
        reads = _get_operand_reads(computation, instruction, 1.0)
        return sum(reads) + _count_written_bytes(computation, instruction)

    # The bytes that each instruction must supply, propagated from the root to the parameters.
    fused = computations[_get_called_names(instruction, "calls")[0]]
    root = list(fused.values())[-1]
    demands: dict[str, float] = collections.defaultdict(float, {root.name: math.inf})
    read_bytes = 0.0
    for inner in reversed(fused.values()):
        size = _count_bytes(inner.arrays)
        demand = min(demands[inner.name], size)
        if inner.opcode == "parameter":
            read_bytes += demand
        reads = _get_operand_reads(fused, inner, demand / size if size else 0.0)
        for (operand_name, _), byte_count in zip(inner.operands, reads, strict=True):
            demands[operand_name] += byte_count
    return read_bytes + _count_written_bytes(fused, root)


def _get_operand_reads(
    computation: _Computation, instruction: _Instruction, output_fraction: float
) -> list[float]:
    """Returns the bytes of each operand that `output_fraction` of the output depends on."""
    sizes = _get_operand_sizes(computation, instruction)
    if instruction.opcode in _SLICING_OPCODES:
        sizes[0] = _count_bytes(instruction.arrays)
    elif instruction.opcode in ("scatter", "dynamic-update-slice"):
        table_count = len(instruction.arrays)
        sizes[:table_count] = [0.0] * table_count  # updated in place
    return [output_fraction * size for size in sizes]


def _count_written_bytes(computation: _Computation, instruction: _Instruction) -> float:
    sizes = _get_operand_sizes(computation, instruction)
    if instruction.opcode in ("tuple", "bitcast"):
        operands = [computation[name] for name, _ in instruction.operands]
        return sum(
            _count_written_bytes(computation, operand) if len(operand.arrays) == 1 else size
            for operand, size in zip(operands, sizes, strict=True)
        )
    if instruction.opcode == "dynamic-update-slice":
        return sizes[1]
    if instruction.opcode == "scatter":
        return sum(sizes[len(instruction.arrays) + 1 :])
    if instruction.opcode == "custom-call" and re.search("cublas|cudnn", instruction.attributes):
        return _count_bytes(instruction.arrays[:1])  # The last output is a workspace.
    return _count_bytes(instruction.arrays)


def _get_operand_sizes(computation: _Computation, instruction: _Instruction) -> list[float]:
    sizes = []
    for name, index in instruction.operands:
        arrays = computation[name].arrays
        sizes.append(_count_bytes(arrays if index is None else arrays[index : index + 1]))
    return sizes


def _count_bytes(arrays: list[_ArrayShape]) -> float:
    return sum(array.byte_count for array in arrays)
