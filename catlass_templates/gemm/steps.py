"""Turns an epilogue into the steps of csrc/kernels/steps, and gives each its UB."""

import ctypes
from typing import cast

from catlass_templates.dtypes import DType
from catlass_templates.epilogue_tree import Node, walk
from catlass_templates.graph.fusion import Fusion
from catlass_templates.graph.operations import OPERATIONS, QUANTISE, SOFTMAX
from catlass_templates.graph.simplify import simplified
from catlass_templates.template import MAX_PARAMETERS

FIRST_CONSTANT = 12  # Among the launch's parameters. The tiling has those before it.
_SCRATCH_AREAS = 3
_MOST_AREAS_TO_REDUCE = 22  # Each then holds eight rows of 256 in the smallest UB.


class Program:
    """The C++ type of each step, the areas of UB that they take, and the bits of its constants.

    The cube hands over its sums as `sums`. If the program `scales`, it applies alpha and the bias.
    Constants are parameters of the launch while there is room, one for each use, so that equal
    values do not make another binary.
    """

    def __init__(self, fusion: Fusion, sums: DType, scales: bool) -> None:
        self._fusion, self._matmul = fusion, fusion.matmuls[0]
        self._sums, self._scales = sums, scales
        self.steps, self.constants, self._free = list[str](), list[int](), list[int]()
        self.areas, self.staging_areas, self._axes = _SCRATCH_AREAS, 0, list[int]()
        if self._matmul.product_dtype is DType.INT32:
            self._step("Integers", self._staged(sums), self._staged(sums))
        else:
            self._compute(simplified(fusion))

    @property
    def driver(self) -> str:
        steps = "".join(f",\n    {step}" for step in self.steps)
        return f"Driver<{self.areas}, {self.staging_areas}{steps}>"

    @property
    def has_room_to_reduce(self) -> bool:
        rows = self._sums is DType.INT32  # The scales take as much as two areas.
        return self.areas + self.staging_areas + 2 * rows <= _MOST_AREAS_TO_REDUCE

    def _compute(self, stored: list[Node]) -> None:
        roots = [node.args[0] if node.axis else node for node in stored]
        nodes = [node for node in walk(roots) if node.op != "constant"]
        if len(self._fusion.products) > 1:  # The first product brings what they share.
            nodes.sort(key=lambda node: node.number - 2 if node.is_product else 0)
        last_user = {argument: node for node in nodes for argument in node.args}
        places: dict[Node, int] = {}
        rounded = self._matmul.product_dtype
        for node in nodes:
            arguments = node.args[:1] if _has_scalar(node) else node.args
            sources = [self._fill(a) if a.op == "constant" else places[a] for a in arguments]
            # The result takes the place of an argument that nothing else needs.
            spent = [
                area
                for argument, area in zip(arguments, sources, strict=True)
                if argument.op == "constant" or last_user[argument] == node
            ]
            self._free += dict.fromkeys(reversed(spent))
            place = places[node] = self._area()
            self._add(node, place, sources)
            dtypes = {i: self._fusion.stores[i].dtype for i, x in enumerate(roots) if x == node}
            is_unrounded = node.is_product and rounded not in (self._sums, DType.FLOAT32)
            is_read = node in last_user or any(stored[number].axis for number in dtypes)
            if is_unrounded and (is_read or [*dtypes.values()] != [rounded]):
                self._step("Round", rounded.cpp_name, place, place)
            for number in dtypes:
                self._store(number, place)
            if node not in last_user:
                self._free.append(place)

    def _store(self, number: int, place: int) -> None:
        store = self._fusion.stores[number]
        axis, head = store.node.axis, ("Operands", number, store.dtype.cpp_name, place)
        if store.node.op in SOFTMAX[1:] or (self._fusion.requantises and not axis):
            return
        staged = self._staged(DType.FLOAT32 if axis else store.dtype)
        if store.node.op == QUANTISE:
            name = "QuantiseRows" if store.dtype is DType.FLOAT32 else "QuantiseBlocks"
            self._step(name, "Operands", place, staged)
        elif axis:
            self._axes += [axis] * (len(SOFTMAX) if store.node.op in SOFTMAX else 1)
            counts = self._axes.count(-1), self._axes.count(-2)
            tail = OPERATIONS[store.node.op].cpp, *counts
            if store.node.op in SOFTMAX:
                return self._step("Softmax", "Operands", number, place, staged, *counts)
            if axis == -1:
                return self._step("ReduceRows", *head, staged, *tail)
            self.areas += 1  # It outlives a strip, so no other step may have it.
            self._step("ReduceColumns", *head, staged, self.areas - 1, *tail)
        elif store.index is not None:
            index = self._fusion.inputs[store.index].dtype
            self._step("Scatter", *head, staged, store.index, index.cpp_name)
        else:
            self._step("Output", *head, staged)

    def _add(self, node: Node, to: int, sources: list[int]) -> None:
        sums, bias = self._sums, self._matmul.bias_dtype or self._matmul.dtype
        if node.is_product and sums is DType.INT32:
            self._step("Dequantised", "Operands", node.number, to, self._staged(sums))
        elif node.is_product and self._scales:
            self._step("ScaledSum", bias.cpp_name, to, self._staged(sums), self._staged(bias))
        elif node.is_product:
            self._step("Sum", sums.cpp_name, node.number, to, self._staged(sums))
        elif node.op == "extra":
            read = self._fusion.inputs[node.number]
            where = to, self._staged(read.dtype), *["true"] * bool(read.blocks)
            self._step("Extra", "Operands", node.number, read.dtype.cpp_name, *where)
        elif node.op == "cast":
            self._step("Round", DType(cast(str, node.value)).cpp_name, to, *sources)
        else:
            scalar = f"s, {self._constant(node.args[1])}" if _has_scalar(node) else ""
            self._step(f"Apply<{OPERATIONS[node.op].cpp}{scalar}>::On", to, *sources)

    def _step(self, name: str, *arguments: object) -> None:
        self.steps.append(f"{name}<{', '.join(map(str, arguments))}>")

    def _fill(self, constant: Node) -> int:
        area = self._area()
        self._step(f"Apply<Fill, {self._constant(constant)}>::On", area)
        return area

    def _constant(self, node: Node) -> str:
        bits = ctypes.c_uint32.from_buffer(ctypes.c_float(cast(float, node.value))).value
        index = FIRST_CONSTANT + bool(self._matmul.grouped_along) + len(self.constants)
        if index == MAX_PARAMETERS:
            return f"Literal<{bits:#010x}>"
        self.constants.append(bits)
        return f"Parameter<{index}>"

    def _area(self) -> int:
        if not self._free:
            self._free.append(self.areas)
            self.areas += 1
        return self._free.pop()

    def _staged(self, dtype: DType) -> int:
        """Two slots, which MTE2 or MTE3 may use at any time, and so no other step can."""
        first = self.staging_areas
        self.staging_areas += 2 * dtype.itemsize // DType.FLOAT32.itemsize
        return first


def _has_scalar(node: Node) -> bool:
    return bool(node.args) and OPERATIONS[node.op].takes_scalar and node.args[1].op == "constant"
