"""Runs vLLM's engine in a new process, with or without tuned kernels."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

LIMITS = {
    "max_model_len": 16,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
    "skip_tokenizer_init": True,
}
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [2]}}
# By default vllm-ascend compiles each block of a model before it captures it, which takes long.
UNCOMPILED_GRAPHS = {
    "compilation_config": {
        "cudagraph_capture_sizes": [2],
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "mode": 0,
    }
}
NO_GRAPHS = {"enforce_eager": True}
NEW_TOKENS = 6

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core"])


@dataclass
class Generated:
    tokens: list  # For each prompt.
    best_two: list  # For each prompt and step, the log probabilities of the likeliest tokens.
    launched: dict
    replays: int
    cache_blocks: int
    report: list
    binds_cpus: bool
    memory_share: float
    met_in_requests: list  # The part of the report that start-up had not made.


def generate(model, prompts, tuned, **options):
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        return pool.submit(_generate, str(model), prompts, tuned, LIMITS | options).result()


def _so_far(worker):
    import torch_npu_inductor
    from torch_npu_inductor.simulator import control

    return control.counters(), torch_npu_inductor.report()


def _generate(model, prompts, tuned, options):
    from unittest import mock

    import torch
    import vllm

    import torch_npu_inductor

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if tuned:
        os.environ["NPU_INDUCTOR_EAGER"] = "1"  # For ranks in processes of their own.
        torch_npu_inductor.enable(eager=True, max_candidates=1)
    llm = vllm.LLM(model, **options)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=2)
    graph, (before, at_start) = torch.npu.NPUGraph, llm.collective_rpc(_so_far)[0]
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        requests = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    after, report = llm.collective_rpc(_so_far)[0]
    from vllm_ascend.ascend_config import get_ascend_config

    answers = [request.outputs[0] for request in requests]
    return Generated(
        [list(answer.token_ids) for answer in answers],
        [[{t: p.logprob for t, p in step.items()} for step in a.logprobs] for a in answers],
        (after - before).launches,
        replay.call_count,
        llm.llm_engine.vllm_config.cache_config.num_gpu_blocks,
        report,
        get_ascend_config().enable_cpu_binding,
        llm.llm_engine.vllm_config.cache_config.resolved_gpu_memory_utilization,
        report[len(at_start) :],
    )
