"""Turns an epilogue tree into the steps of csrc/kernels/fusion/steps.h, and gives each its UB."""

import ctypes
from dataclasses import dataclass, field
from typing import cast

from catlass_templates.epilogue_tree import PRODUCT, Node, product_index, walk
from catlass_templates.problem import DType, Problem
from catlass_templates.template import MAX_PARAMETERS

FIRST_CONSTANT = 12  # Among the launch's parameters. The schedule has those before it.
_SCRATCH_AREAS = 3
# Each operation in C++, and about the cycles that it takes for 64 elements.
_OPERATIONS = {
    "neg": ("Neg", 1),
    "abs": ("Abs", 1),
    "exp": ("evg::Exp", 2),
    "relu": ("evg::Relu", 1),
    "gelu": ("Gelu, Scratch", 18),
    "gelu_tanh": ("GeluTanh, Scratch", 13),
    "silu": ("Silu, Scratch", 8),
    "sigmoid": ("Sigmoid, Scratch", 9),
    "tanh": ("Tanh, Scratch", 34),
    "add": ("evg::Add", 2),
    "sub": ("evg::Sub", 2),
    "mul": ("evg::Mul", 2),
    "div": ("evg::Div", 4),
    "maximum": ("evg::Max", 2),
    "minimum": ("evg::Min", 2),
}
# These commute, and have an instruction that takes one side as a scalar.
_WITH_SCALAR = ("add", "mul", "maximum", "minimum")


def out_dtype(problem: Problem) -> DType:
    return problem.out_dtype or problem.dtype


def simplified(problem: Problem) -> list[Node]:
    """The root of each output in fewer instructions. It rounds wherever the original does.

    Outputs that lie side by side all have the first one's steps.
    """
    outputs = problem.outputs[:1] if problem.is_side_by_side else problem.outputs
    done: dict[Node, Node] = {}
    for node in walk(output.root for output in outputs):
        args = tuple(done[argument] for argument in node.args)
        done[node] = _cheaper(Node(node.op, args, node.value), problem)
    roots = [(done[output.root], output.dtype) for output in outputs]
    return [x.args[0] if x.op == "cast" and x.value == dtype else x for x, dtype in roots]


def _cheaper(node: Node, problem: Problem) -> Node:
    op, args = node.op, node.args
    if op == "cast" and node.value in (DType.FLOAT32, _holds(args[0], problem)):
        return args[0]
    if op == "sub" and args[1].op == "constant":
        op, args = "add", (args[0], Node("constant", value=-_number(args[1])))
    if op in _WITH_SCALAR and args[0].op == "constant":
        args = args[::-1]
    if op == "add" and args[0].op == "tanh" and args[1] == Node("constant", value=1):
        # So GPT-2 spells its GELU. A sigmoid takes a third of the time, and nothing cancels.
        half = Node("sigmoid", (Node("add", args[0].args * 2),))
        return Node("add", (half, half))
    return Node(op, args, node.value)


def vector_cycles(problem: Problem) -> int:
    """About what a vector core spends on 64 elements: a cycle for each leaf and each output."""
    cycles = {"cast": 2, "constant": 0, **{op: cost for op, (_, cost) in _OPERATIONS.items()}}
    roots = simplified(problem)
    return len(roots) + sum(cycles.get(node.op, 1) for node in walk(roots))


def _holds(node: Node, problem: Problem) -> object:
    """A dtype that holds the node's value exactly."""
    if node.op == "extra":
        return problem.extras[int(_number(node))].dtype
    if node.op in ("neg", "abs", "relu"):
        return _holds(node.args[0], problem)
    return {"product": problem.rounds_products_to, "cast": node.value}.get(node.op, DType.FLOAT32)


def _number(node: Node) -> float:
    assert isinstance(node.value, int | float)
    return float(node.value)


@dataclass
class Program:
    """The C++ type of each step, the areas of UB that they take, and the bits of its constants.

    `on_cube` says that the cube cores finish the product. Constants are parameters of the launch
    while there is room, one for each use, so that equal values do not make another binary. With
    `has_form`, the steps find their operands through the `Form` named `Operands`.
    """

    problem: Problem
    on_cube: bool
    has_form: bool = False
    first_constant: int = FIRST_CONSTANT
    constants: list[int] = field(default_factory=list, init=False)
    steps: list[str] = field(default_factory=list, init=False)
    areas: int = field(default=_SCRATCH_AREAS, init=False)
    staging_areas: int = field(default=0, init=False)
    _free: list[int] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        roots = simplified(self.problem)
        nodes = [node for node in walk(roots) if node.op != "constant"]
        if self.problem.products > 1:  # The first product brings what they share.
            nodes.sort(key=lambda node: product_index(node) - 2 if node.op == "product" else 0)
        last_user = {argument: node for node in nodes for argument in node.args}
        places: dict[Node, int] = {}
        for node in nodes:
            with_scalar = node.op in _WITH_SCALAR and node.args[1].op == "constant"
            arguments = node.args[:1] if with_scalar else node.args
            sources = [self._fill(a) if a.op == "constant" else places[a] for a in arguments]
            # The result takes the place of an argument that nothing else needs.
            spent = [
                area
                for argument, area in zip(arguments, sources, strict=True)
                if argument.op == "constant" or last_user[argument] == node
            ]
            self._free += dict.fromkeys(reversed(spent))
            places[node] = self._area()
            self._add(node, places[node], sources, with_scalar)
            outputs = [index for index, root in enumerate(roots) if root == node]
            dtypes = [self.problem.outputs[index].dtype for index in outputs]
            rounded = self.problem.rounds_products_to
            is_unrounded = self.problem.dtype is DType.INT8 or not self.on_cube
            is_unrounded &= node.op == "product" and rounded is not DType.FLOAT32
            if is_unrounded and (node in last_user or dtypes != [rounded]):
                self._step("Round", rounded.cpp_name, places[node], places[node])
            for index, dtype in zip(outputs, dtypes, strict=True):
                which = [f"SavedIn<{len(self.problem.extras) + index - 1}>"] * bool(index)
                which = [f"NthOutput<Operands, {index}>"] if self.has_form else which
                self._step("Output", dtype.cpp_name, places[node], self._staged(dtype), *which)
            if node not in last_user:
                self._free.append(places[node])

    @property
    def driver(self) -> str:
        steps = "".join(f",\n    {step}" for step in self.steps)
        return f"Driver<{self.areas}, {self.staging_areas}{steps}>"

    def _add(self, node: Node, to: int, sources: list[int], with_scalar: bool) -> None:
        dtype = self.problem.dtype
        if node.op == "product" and dtype is DType.INT8:
            staged = self._staged(DType.INT32)
            self._step("Dequantised", "Operands", product_index(node), to, staged)
        elif node.op == "product" and self.on_cube:
            nth = [product_index(node)] * (node != PRODUCT)
            self._step("Product", dtype.cpp_name, to, self._staged(dtype), *nth)
        elif node.op == "product":
            staged = self._staged(DType.FLOAT32)
            self._step("ScaledSum", dtype.cpp_name, to, staged, self._staged(dtype))
        elif node.op == "extra":
            index = int(_number(node))
            dtype = self.problem.extras[index].dtype
            self._step("Extra", dtype.cpp_name, index, to, self._staged(dtype))
        elif node.op == "cast":
            self._step("Round", DType(cast(str, node.value)).cpp_name, to, *sources)
        else:
            scalar = f"s, {self._constant(node.args[1])}" if with_scalar else ""
            self._step(f"Apply<{_OPERATIONS[node.op][0]}{scalar}>::On", to, *sources)

    def _step(self, name: str, *arguments: object) -> None:
        self.steps.append(f"{name}<{', '.join(map(str, arguments))}>")

    def _fill(self, constant: Node) -> int:
        area = self._area()
        self._step(f"Apply<Fill, {self._constant(constant)}>::On", area)
        return area

    def _constant(self, node: Node) -> str:
        bits = ctypes.c_uint32.from_buffer(ctypes.c_float(_number(node))).value
        index = self.first_constant + len(self.constants)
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
