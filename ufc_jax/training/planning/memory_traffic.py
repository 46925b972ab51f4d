"""Estimates a compiled program's memory traffic per device, by parsing its HLO text.

A kernel counts as reading its operands and writing its result once. A loop counts its known or
expected trips, and a conditional its cheapest branch.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ufc_jax.nets.cost_scale import read_expected_trip_count

KERNEL_OPCODES = {"fusion", "custom-call", "copy", "sort", "dot", "convolution"}
COLLECTIVE = re.compile(r"(all-(gather|reduce|to-all)|reduce-scatter|collective-permute)(-done)?")
COMPUTATION_HEADER = re.compile(r"(ENTRY )?(%[\w.-]+) .*\{")
INSTRUCTION = re.compile(r" +(?:ROOT )?(%[\w.-]+) = (.+?) ([a-z-]+)\(([^)]*)\)(.*)")
ARRAY_TYPE = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
NAME = re.compile(r"%[\w.-]+")


class MemoryTraffic(NamedTuple):
    kernel_bytes: float = 0  # read from and written to the device's memory
    collective_bytes: float = 0  # in the collectives' results


class HloInstruction(NamedTuple):
    name: str
    result_type: str
    opcode: str
    operands: str
    attributes: str


def _count_type_bytes(hlo_type: str, with_workspace: bool = True) -> int:
    """A flat array of bytes is taken to be a library call's workspace."""
    byte_count = 0
    for dtype, shape in ARRAY_TYPE.findall(hlo_type):
        bit_count = int(match[0]) if (match := re.search(r"\d+", dtype)) else 8
        if with_workspace or not (dtype in ("s8", "u8") and shape.isdigit()):
            byte_count += bit_count // 8 * math.prod(int(size) for size in shape.split(",") if size)
    return byte_count


def _count_kernel_bytes(kernel: HloInstruction, operand_bytes: list[int]) -> int:
    if "update" in kernel.name:  # it overwrites part of its largest operand in place
        return 2 * sum(sorted(operand_bytes)[:-1])
    written_bytes = _count_type_bytes(kernel.result_type, with_workspace=False)
    if "slice" in kernel.name or "gather" in kernel.name:  # it reads only part of an operand
        operand_bytes = [min(size, 4 * written_bytes) for size in operand_bytes]
    return written_bytes + sum(operand_bytes)


def count_memory_traffic(hlo_text: str) -> MemoryTraffic:
    computations: dict[str, list[HloInstruction]] = {}
    for line in hlo_text.splitlines():
        if header := COMPUTATION_HEADER.fullmatch(line):
            instructions = computations["ENTRY" if header[1] else header[2]] = []
        elif match := INSTRUCTION.match(line):
            instructions.append(HloInstruction(*match.groups()))

    def iterate_traffic(computation: str) -> Iterator[MemoryTraffic]:
        sizes = {x.name: _count_type_bytes(x.result_type) for x in computations[computation]}
        for instruction in computations[computation]:
            name, _, opcode, operands, attributes = instruction
            if opcode in KERNEL_OPCODES:
                operand_bytes = [sizes[operand] for operand in NAME.findall(operands)]
                yield MemoryTraffic(_count_kernel_bytes(instruction, operand_bytes))
            elif COLLECTIVE.fullmatch(opcode):
                yield MemoryTraffic(0, sizes[name])
            elif opcode == "conditional":
                yield min(map(sum_traffic, NAME.findall(attributes.partition("metadata=")[0])))
            elif opcode in ("while", "call", "async-start"):
                (body,) = re.findall(r"(?:body|to_apply|calls)=(%[\w.-]+)", attributes)
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                scope_names = "".join(re.findall(r'op_name="([^"]*)"', attributes))
                trip_count = int(known[1]) if known else read_expected_trip_count(scope_names)
                yield MemoryTraffic(*(size * trip_count for size in sum_traffic(body)))

    def sum_traffic(computation: str) -> MemoryTraffic:
        return MemoryTraffic(*map(sum, zip(*iterate_traffic(computation), strict=True)))

    return sum_traffic("ENTRY")
