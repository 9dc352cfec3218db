"""The matmuls of real models, in two sets that share no model and no weight shape."""

import itertools
import random
from dataclasses import replace
from typing import NamedTuple

from catlass_templates import DType, Problem, Strides
from catlass_templates.epilogue_tree import PRODUCT, Node
from catlass_templates.graph.fusion import Fusion, Input
from catlass_templates.usual_problems import GROUPED_MM, QUANT_MATMUL, dense_problem

# Of m·n·k, since the simulator's work grows with it. Llama-3-8B's largest layer is just under the
# first at 512 tokens, and under the second at 2,048.
MOST_PRODUCTS, MOST_PRODUCTS_IN_FULL = 2**35, 2**37
DECODER_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 100, 128, 256, 384, 512, 777, 1024, 2048, 4096)
ENCODER_TOKENS = (24, 64, 128, 256, 384, 512, 1024, 1536, 2048, 4096, 8192)


class Model(NamedTuple):
    """Sizes as in the model's published configuration. `qkv` is the three projections' width."""

    hidden: int
    qkv: int
    feed_forward: int
    outputs: int
    heads: int
    head: int
    dtype: DType
    bias: bool
    tokens: tuple[int, ...]


# float16 also stands for bfloat16, which runs at the same rates and would only add to the builds.
HALF, FLOAT = DType.FLOAT16, DType.FLOAT32
FOR_FITTING = {
    "T5-small": Model(512, 1536, 2048, 32128, 8, 64, FLOAT, False, ENCODER_TOKENS),
    "DeiT-tiny": Model(192, 576, 768, 1000, 3, 64, HALF, True, (197, 788, 3152, 6304)),
    "Whisper-large": Model(1280, 3840, 5120, 51865, 20, 64, HALF, True, (1, 5, 40, 448, 1500)),
    "GPT-2 XL": Model(1600, 4800, 6400, 50257, 25, 64, HALF, True, DECODER_TOKENS),
    "Phi-2": Model(2560, 7680, 10240, 51200, 32, 80, HALF, True, DECODER_TOKENS),
    "Gemma-2B": Model(2048, 2560, 16384, 256000, 8, 256, HALF, False, DECODER_TOKENS),
    "Falcon-7B": Model(4544, 4672, 18176, 65024, 71, 64, HALF, False, DECODER_TOKENS),
}
HELD_OUT = {
    "MiniLM-L6": Model(384, 1152, 1536, 30522, 12, 32, FLOAT, True, ENCODER_TOKENS),
    "BERT-base": Model(768, 2304, 3072, 30522, 12, 64, HALF, True, ENCODER_TOKENS),
    "ViT-large": Model(1024, 3072, 4096, 1000, 16, 64, HALF, True, (197, 394, 1576, 6304)),
    "SmolLM2-135M": Model(576, 960, 1536, 49152, 9, 64, HALF, False, DECODER_TOKENS),
    "Qwen2.5-0.5B": Model(896, 1152, 4864, 151936, 14, 64, HALF, False, DECODER_TOKENS),
    "Qwen2.5-7B": Model(3584, 4608, 18944, 152064, 28, 128, HALF, False, DECODER_TOKENS),
    "Llama-3-8B": Model(4096, 6144, 14336, 128256, 32, 128, HALF, False, DECODER_TOKENS),
}
# Qwen3-30B-A3B's and Qwen1.5-MoE-A2.7B's, as n and k.
EXPERTS = (768, 2048), (2048, 768), (1408, 2048), (2048, 1408)


def sample(models, count, most_products=MOST_PRODUCTS):
    """That many distinct problems, always the same ones. A smaller count gives a prefix."""
    draw, problems = random.Random(0), {}
    while len(problems) < count:
        problem = _one_of(draw.choice(list(models.values())), draw)
        if problem.batch * problem.m * problem.n * problem.k <= most_products:
            problems[problem] = None
    return list(problems)


def training_step(models, tokens):
    """Each 16-bit weight's three matmuls at full size. q is a slice of q, k and v side by side."""
    for model in (model for model in models.values() if model.dtype is HALF):
        hidden, wide = model.hidden, model.feed_forward
        for n, k in (model.qkv, hidden), (wide, hidden), (hidden, wide), (model.outputs, hidden):
            yield Problem.dense(tokens, n, k, HALF, "NT")
            yield Problem.dense(tokens, k, n, HALF, "NN")
            yield Problem.dense(n, k, tokens, HALF, "TN")
        sliced = Strides(0, model.qkv, 1)
        yield replace(Problem.dense(tokens, hidden, hidden, HALF, "NN"), a=sliced)
        yield replace(Problem.dense(tokens, hidden, hidden, HALF, "NT"), out=sliced)


def with_epilogues(problems):
    """The same sizes in float16, with a GELU and a residual in turn."""

    def gelu(problem):
        return Fusion.of(replace(problem, dtype=HALF, epilogue=Node("gelu", (PRODUCT,))))

    def residual(problem):
        added = Node("add", (PRODUCT, Node("extra", value=0)))
        fusion = Fusion.of(replace(problem, dtype=HALF, epilogue=added))
        return replace(fusion, inputs=(Input(HALF, problem.out),))

    return [fuse(problem) for fuse, problem in zip(itertools.cycle((gelu, residual)), problems)]


def int8_and_grouped(count):
    """In turn, a held-out model's linear layer in int8, and eight experts of a mixture."""
    layers = [p for p in sample(HELD_OUT, 8 * count) if p.b.row == 1 and p.batch == 1]
    draw, problems = random.Random(0), []
    for layer in [layer for layer in layers if layer.m <= 512][: count // 2]:
        problems += [
            dense_problem(QUANT_MATMUL, layer.m, layer.n, layer.k, DType.INT8, "NT"),
            dense_problem(GROUPED_MM, 8 * layer.m, *draw.choice(EXPERTS), HALF, groups=8),
        ]
    return problems


def _one_of(model, draw):
    tokens, hidden, dtype = draw.choice(model.tokens), model.hidden, model.dtype
    wide = model.feed_forward
    weights = (model.qkv, hidden), (hidden, hidden), (wide, hidden), (hidden, wide)
    [(n, k)] = draw.choices([*weights, (model.outputs, hidden)], (3, 3, 3, 3, 1))
    [kind] = draw.choices(("forward", "input gradient", "weight gradient", "heads"), (6, 1, 1, 1))
    if kind == "heads":
        length, batch = draw.choice((32, 128, 197, 512, 1024)), model.heads * draw.choice((1, 8))
        queries = 1 if 1 in model.tokens and draw.random() < 0.5 else length
        sizes, layout = draw.choice((((length, model.head), "NT"), ((model.head, length), "NN")))
        return Problem.dense(queries, *sizes, dtype, layout, "bmm", batch)
    if kind == "forward" or tokens < 100:
        return Problem.dense(tokens, n, k, dtype, "NT", "addmm" if model.bias else "mm")
    if kind == "input gradient":
        return Problem.dense(tokens, k, n, dtype, "NN")
    return Problem.dense(n, k, tokens, dtype, "TN")
