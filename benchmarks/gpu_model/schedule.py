"""Count the launches and bytes of each loop in a compiled GPU program.

Launches come from XLA's schedule. Bytes and times are a model, which ignores the L2 cache,
arithmetic, contention between atomic additions, and CUDA graphs.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

LAUNCH_SECONDS, SYNC_SECONDS, BYTES_PER_SECOND = 2.5e-6, 15e-6, 2.5e12
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_LAUNCHING = {"fusion", "custom-call", "copy", "copy-start", "sort", "rng-bit-generator"}


@dataclass
class Instruction:
    name: str
    element_count: int
    byte_count: int
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.arguments)

    def get_callees(self) -> dict[str, str]:
        return dict(re.findall(r"(body|condition|calls|to_apply)=%([\w.\-]+)", self.attributes))


type Module = dict[str, list[Instruction]]


@dataclass
class LoopCost:
    """One iteration of a loop, without its inner loops. `trip_count` is None if data decide it."""

    label: str
    trip_count: int | None
    kernel_bytes: list[int] = field(default_factory=list)
    inner_loops: list["LoopCost"] = field(default_factory=list)

    def accumulate(self, measure: Callable[["LoopCost"], float], dynamic_trips: float) -> float:
        """Add up `measure` over all iterations; a data-dependent loop has `dynamic_trips`."""
        inner = sum(loop.accumulate(measure, dynamic_trips) for loop in self.inner_loops)
        return (self.trip_count or dynamic_trips) * (measure(self) + inner)

    def walk(self) -> Iterator["LoopCost"]:
        """Yield this loop, and every loop inside it."""
        yield self
        for loop in self.inner_loops:
            yield from loop.walk()

    def count_launches(self) -> int:
        return len(self.kernel_bytes)

    def count_bytes(self) -> int:
        return sum(self.kernel_bytes)

    def estimate_seconds(self) -> float:
        kernels = sum(max(LAUNCH_SECONDS, size / BYTES_PER_SECOND) for size in self.kernel_bytes)
        return kernels + (SYNC_SECONDS if self.trip_count is None else 0)


def measure_shape(shape_text: str) -> tuple[int, int]:
    """The element count and byte count of an array or tuple shape."""
    element_count = byte_count = 0
    for bits, dimensions in re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape_text):
        size = math.prod(map(int, filter(None, dimensions.split(","))))
        element_count += size
        byte_count += size * max(int(bits or 8) // 8, 1)
    return element_count, byte_count


def parse_module(text: str) -> Module:
    computations: Module = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            current = computations["ENTRY" if header[1] else header[2]] = []
        elif computations and (match := _INSTRUCTION.match(line)):
            current.append(Instruction(match[1], *measure_shape(match[2]), *match.group(3, 4, 5)))
    return computations


def get_read_fractions(name: str, module: Module) -> list[float]:
    """The share of each parameter that a fusion reads; none, for an in-place update's target."""
    body = module[name]
    by_name = {each.name: each for each in body}
    fractions = dict.fromkeys(by_name, 0.0) | {body[-1].name: 1.0}
    for user in reversed(body):
        shares = [1.0] * len(user.operands)
        if user.opcode == "fusion":
            shares = get_read_fractions(user.get_callees()["calls"], module)
        elif user.opcode in ("dynamic-slice", "slice", "gather"):
            shares[0] = user.element_count / max(by_name[user.operands[0]].element_count, 1)
        elif user.opcode in ("dynamic-update-slice", "scatter"):
            shares[0] = 0
        for operand, share in zip(user.operands, shares, strict=True):
            fractions[operand] += share * min(fractions[user.name], 1)
    parameters = sorted((each for each in body if each.opcode == "parameter"), key=get_position)
    return [min(fractions[each.name], 1) for each in parameters]


def get_position(parameter: Instruction) -> int:
    return int(parameter.arguments)


def count_written_bytes(body: list[Instruction]) -> int:
    by_name = {each.name: each for each in body}

    def count(result: Instruction) -> int:
        if result.opcode in ("tuple", "bitcast"):
            return sum(count(by_name[name]) for name in result.operands)
        update = {"dynamic-update-slice": 1, "scatter": -1}.get(result.opcode)
        return (result if update is None else by_name[result.operands[update]]).byte_count

    return count(body[-1])


def add_cost(cost: LoopCost, name: str, module: Module) -> LoopCost:
    sizes = {each.name: each.byte_count for each in module[name]}
    for each in module[name]:
        called = each.get_callees()
        if each.opcode == "while":
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', each.attributes)
            label = re.search(r'op_name="([^"]*)', each.attributes)
            inner = LoopCost(label[1] if label else each.name, trips and int(trips[1]))
            cost.inner_loops.append(add_cost(inner, called["body"], module))
            if not trips:
                add_cost(inner, called["condition"], module)
        elif each.opcode == "conditional":
            for branch in re.findall(r"%([\w.\-]+)", each.attributes.split("metadata")[0]):
                if branch in module:
                    cost.inner_loops.append(add_cost(LoopCost("branch", None), branch, module))
        elif each.opcode in ("call", "async-start"):
            add_cost(cost, called.get("to_apply") or called["calls"], module)
        elif each.opcode == "fusion":
            shares = zip(each.operands, get_read_fractions(called["calls"], module), strict=True)
            read = round(sum(sizes[operand] * share for operand, share in shares))
            cost.kernel_bytes.append(read + count_written_bytes(module[called["calls"]]))
        elif each.opcode in _LAUNCHING:
            cost.kernel_bytes.append(each.byte_count + sum(sizes[key] for key in each.operands))
    return cost


def analyze_loops(hlo_text: str) -> LoopCost:
    """Return the cost of a compiled program, as a loop of one iteration."""
    return add_cost(LoopCost("program", 1), "ENTRY", parse_module(hlo_text))
