"""One problem for each kernel family, and for each of its paths through the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from catlass_templates import Chip, DType, MatmulConfig, Problem, Strides
from catlass_templates.chips import ASCEND_950
from catlass_templates.epilogue_tree import HALVES, PRODUCT, Node, product
from catlass_templates.gemm.template import MatmulTemplate, named
from catlass_templates.graph.fusion import Computation, Fusion, Input, Norm, Prologue, Store
from catlass_templates.graph.operations import COMPARISONS, REDUCTIONS, SOFTMAX
from catlass_templates.problem import FLOAT_DTYPES, Format
from catlass_templates.usual_problems import (
    GROUPED_MATMUL,
    GROUPED_MM,
    GROUPED_MX_MATMUL,
    MX_MATMUL,
    QUANT_MATMUL,
    dense_problem,
    gated_experts,
    mx_problem,
)
from torch_npu_inductor import toolchain
from torch_npu_inductor.ops import mx
from torch_npu_inductor.ops.wide_mm import INT_MM

# No side is a multiple of a fractal, and some cores get several tiles.
_M, _N, _K = 1000, 776, 520
_TILES = MatmulConfig(128, 128, 128, 64)
_ROW, _COLUMN = Strides(0, 0, 1), Strides(0, 1, 0)


@dataclass(frozen=True)
class Case:
    family: str
    problem: Computation
    config: MatmulConfig


def cases(chip: Chip) -> list[Case]:
    # Only this one is chosen for speed. The others' tiles are chosen to reach their code.
    large = Problem.dense(2048, 2048, 2048)
    best = Case("first choice", large, MatmulTemplate().configs(large, chip)[0])
    scaled = *_int8_and_grouped(), *_mx(chip), *_wide()
    found = *_on_the_cube(chip), *_schedules(), *_fused(), *_stores(), *scaled, *_layers(), best
    return [replace(case, config=named(case.config, case.problem)) for case in found]


def _on_the_cube(chip: Chip) -> list[Case]:
    plain = Problem.dense(_M, _N, _K)
    all_of_l0c = MatmulConfig(128, chip.arch.l0c_bytes // (4 * 128), 128, 32)
    small = Problem.dense(24, 40, 56, op="bmm", batch=500)
    return [
        *(
            Case(f"cube {layout}", Problem.dense(_M, _N, _K, dtype, layout, op), _TILES)
            for dtype in FLOAT_DTYPES
            for layout, op in (("NT", "addmm"), ("TN", "mm"))
        ),
        Case("one row", Problem.dense(1, _N, _K, layout="NT"), replace(_TILES, m=16)),
        Case("unit flags", plain, all_of_l0c),
        Case("staggered", plain, replace(_TILES, stagger=True)),
        Case("resident operand", plain, replace(_TILES, a_slots=5)),
        Case(
            "carried operand",
            plain,
            replace(_TILES, b_slots=3, group=2, along="n", cores=4, carry=True),
        ),
        Case(
            "past the L2",
            Problem.dense(16, _N, _K, layout="NT"),
            replace(_TILES, m=16, bypass=True),
        ),
        Case("wide rows", replace(plain, a=Strides(0, 128256, 1)), _TILES),
        Case("batched loads", small, MatmulConfig(32, 48, 64, 64, matrices=8)),
    ]


def _schedules() -> list[Case]:
    scaled = replace(Problem.dense(_M, _N, _K, op="addmm"), alpha=0.5, beta=2.0, bias=_COLUMN)
    deep, plain = Problem.dense(72, 200, 4104), Problem.dense(_M, _N, _K)
    return [
        Case("scaled", scaled, replace(_TILES, m=64)),
        Case("split-K", deep, replace(_TILES, splits=8)),
        Case("split-K on the cube", deep, replace(_TILES, splits=8, on_cube=True)),
        Case("stream-K", plain, replace(_TILES, stream=True)),
        Case("stream-K on the cube", plain, replace(_TILES, stream=True, on_cube=True, cores=10)),
        Case("repacked", Problem.dense(_M, _N + 1, _K + 1), replace(_TILES, repack="ab")),
        Case(
            "repacked behind a lead",
            Problem.dense(_M, _N, _K, layout="TN"),
            replace(_TILES, repack="a", lead=1),
        ),
    ]


def _fused() -> list[Case]:
    """Between them, these trees have every operation and every kind of extra."""

    def node(op: str, *arguments: Node) -> Node:
        return Node(op, arguments)

    def fused(problem: Problem, tree: Node, extra_strides: Strides) -> Fusion:
        store = Store(tree, problem.dtype, problem.out)
        return Fusion((problem,), (store,), (Input(problem.dtype, extra_strides),))

    extra = Node("extra", value=0)
    halved = node("tanh", node("mul", PRODUCT, Node("constant", value=0.5)))
    gated = node("minimum", node("sigmoid", extra), node("silu", node("neg", PRODUCT)))
    rounded = Node("cast", (node("gelu_tanh", node("relu", PRODUCT)),), "bfloat16")
    damped = node("div", PRODUCT, node("exp", node("abs", extra)))
    linear = Problem.dense(_M, _N, _K, DType.BFLOAT16, "NT", "addmm")
    residual = fused(linear, node("add", node("gelu", PRODUCT), extra), linear.out)
    scaled = fused(replace(linear, alpha=0.5), node("maximum", halved, gated), _COLUMN)
    deep = fused(Problem.dense(72, 200, 4104), node("sub", rounded, damped), _ROW)
    saving = replace(residual, stores=(*residual.stores, *Fusion.of(linear).stores))
    batch = Problem.dense(24, 40, 56, linear.dtype, op="bmm", batch=500)
    small = fused(batch, node("add", node("gelu", PRODUCT), extra), batch.out)
    floats = Problem.dense(_M, _N, _K, DType.FLOAT32)
    narrowed = Fusion((floats,), (Store(PRODUCT, DType.FLOAT16, floats.out),))
    slopes = (node(f"{x}_backward", PRODUCT, extra) for x in ("silu", "gelu", "gelu_tanh"))
    backward = tuple(Store(x, linear.dtype, linear.out) for x in slopes)
    return [
        Case("fused", residual, replace(_TILES, m=64)),
        Case("fused, scaled", replace(scaled, stores=(*scaled.stores, *backward)), _TILES),
        Case("fused, split-K", deep, replace(_TILES, splits=8)),
        Case("fused, stream-K", saving, replace(_TILES, stream=True)),
        Case("fused, batched loads", small, MatmulConfig(32, 48, 64, 64, matrices=8)),
        Case("fused, repacked", residual, replace(_TILES, repack="a", lead=1)),
        Case("fused cast", narrowed, _TILES),
    ]


def _stores() -> list[Case]:
    """Between them, these have each reduction and comparison, and each kind of store."""
    plain, deep = Problem.dense(_M, _N, _K), Problem.dense(72, 200, 4104)

    def reducing(problem: Problem, axis: int, names: Sequence[str] = REDUCTIONS) -> Fusion:
        strides = Strides(0, 1 if axis == -1 else problem.n, 1)
        stores = (Store(Node(x, (PRODUCT,), axis), DType.FLOAT32, strides) for x in names)
        return Fusion((problem,), tuple(stores))

    integers, gate, tree = Node("extra", value=0), Node("extra", value=1), PRODUCT
    for number, name in enumerate(COMPARISONS):
        holds = Node(name, (integers, Node("constant", value=number - 3.0)))
        tree = Node("where", (holds, tree, gate)) if name == "ne" else Node("add", (tree, holds))
    inputs = Input(DType.INT32, _ROW), Input(plain.dtype, plain.out, 8), Input(DType.INT64, _COLUMN)
    scattered = Store(tree, plain.dtype, plain.out, index=2, rows=_M + 24)
    return [
        Case("reduced rows", reducing(plain, -1), _TILES),
        Case("softmax", reducing(plain, -1, SOFTMAX), _TILES),
        Case("reduced columns, split-K", reducing(deep, -2), replace(_TILES, splits=8)),
        Case("selected and scattered", Fusion((plain,), (scattered,), inputs), _TILES),
    ]


def _mx(chip: Chip) -> list[Case]:
    dense = mx_problem(MX_MATMUL, _M, _N, 1216, DType.FLOAT8_E4M3FN)
    grouped = mx_problem(GROUPED_MX_MATMUL, _M, 800, 576, DType.FLOAT8_E5M2, "NN", groups=4)
    experts = mx_problem(GROUPED_MX_MATMUL, 200, 640, 576, DType.FLOAT8_E4M3FN, "NN", groups=4)
    experts = replace(experts, b_format=Format.FRACTAL_NZ)
    found = [
        Case("MXFP8", replace(dense, bias=_ROW, bias_dtype=DType.FLOAT32), _TILES),
        Case("gated MXFP8", _gated((dense,)), _TILES),
        Case("grouped MXFP8", grouped, _TILES),
        Case("MXFP8 experts, quantised again", gated_experts(experts), _TILES),
    ]
    return found if chip.arch == ASCEND_950 and toolchain.has_cann(mx.OLDEST_CANN) else []


def _int8_and_grouped() -> list[Case]:
    problems = {
        "int8": dense_problem(QUANT_MATMUL, _M, _N, _K, DType.INT8),
        "grouped": dense_problem(GROUPED_MATMUL, _M, _N, _K, DType.FLOAT16, groups=4),
        "grouped int8": dense_problem(GROUPED_MATMUL, _M, _N, _K, DType.INT8, groups=4),
        "grouped along k": dense_problem(GROUPED_MM, _K, _N, _M, DType.BFLOAT16, "TN", groups=4),
    }
    gate_up = dense_problem(GROUPED_MATMUL, 200, 576, 528, DType.INT8, groups=4)
    listed, scale, tokens = gate_up.extras
    extras = listed, scale._replace(dtype=DType.FLOAT32), tokens
    gate_up = replace(gate_up, extras=extras, b_format=Format.FRACTAL_NZ)
    found = [Case(family, problem, _TILES) for family, problem in problems.items()]
    return [*found, Case("int8 experts, quantised again", gated_experts(gate_up), _TILES)]


def _layers() -> list[Case]:
    """Between them, these have each arrangement of weights, in floating point and in int8."""

    query = Problem.dense(_M, _N, _K, DType.BFLOAT16, "NT")
    key = Problem.dense(_M, 136, _K, DType.BFLOAT16, "NT", "addmm")
    decode = replace(
        dense_problem(QUANT_MATMUL, 72, 800, _K, DType.INT8), b_format=Format.FRACTAL_NZ
    )
    experts = dense_problem(GROUPED_MATMUL, _M, _N, _K, DType.INT8, groups=4)
    terms = tuple(Problem.dense(_M, x.n, 24, DType.FLOAT32, "NT") for x in (query, key))
    problems: dict[str, Computation] = {
        "side by side": Fusion.side_by_side((query, key, key)),
        "apart, with terms": replace(
            Fusion.side_by_side((query, key)), terms=terms, are_apart=True
        ),
        "gated, saving": _gated((query, query), PRODUCT, product(1)),
        "gated int8 experts": _gated((experts,)),
        "quantising": Fusion.side_by_side((decode, decode), Prologue(DType.BFLOAT16, decode.a)),
        "gated, after a norm": replace(
            _gated((query,)), prologue=Prologue(query.dtype, query.a, Norm(1e-6, residual=True))
        ),
        "int32 sums": replace(decode, out_dtype=DType.INT32, extras=decode.extras[:1]),
    }
    return [Case(family, problem, _TILES) for family, problem in problems.items()]


def _gated(matmuls: tuple[Problem, ...], *saved: Node) -> Fusion:
    gate, up = HALVES if len(matmuls) == 1 else (PRODUCT, product(1))
    roots, n = (Node("mul", (Node("silu", (gate,)), up)), *saved), matmuls[0].n * len(matmuls) // 2
    return Fusion(matmuls, tuple(Store(x, DType.BFLOAT16, Strides(0, n, 1)) for x in roots))


def _wide() -> list[Case]:
    def wide(op: str, problem: Problem, dtype: DType = DType.FLOAT32) -> Problem:
        return replace(problem, op=op, out_dtype=dtype)

    router = wide("mm.dtype", Problem.dense(72, 200, 4104))
    scaled = wide("addmm.dtype", replace(Problem.dense(_M, _N, _K, op="addmm"), alpha=0.5))
    integers = wide(INT_MM, Problem.dense(_M, _N, _K, DType.INT8), DType.INT32)
    return [
        Case("float32 output", wide("mm.dtype", Problem.dense(_M, _N, _K)), _TILES),
        Case("float32 output, scaled", scaled, _TILES),
        Case("float32 output, split-K", router, replace(_TILES, splits=8)),
        Case("int32 output", integers, _TILES),
    ]
