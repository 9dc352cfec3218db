"""vLLM with vllm-ascend, unchanged, on tuned kernels. `make vllm` runs it on the simulator."""

import os

# The engine stays in this process, so that `report()` here is the worker's.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm

import torch_npu_inductor
from torch_npu_inductor.cli.tables import print_results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a small village by the sea,"]


def main() -> None:
    torch_npu_inductor.enable(eager=True, max_candidates=2)
    llm = vllm.LLM(
        MODEL,
        dtype="float16",
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=2,
        kv_cache_memory_bytes=32 << 20,
        compilation_config={
            "mode": 0,  # Graphs without vllm-ascend's compile step, which takes long.
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [2],
        },
        # For other environments than ours, where vllm-ascend may stop irqbalance.
        additional_config={"enable_cpu_binding": False},
    )
    answers = llm.generate(PROMPTS, vllm.SamplingParams(temperature=0, max_tokens=8))
    # At exit, vLLM would look for process groups that are gone by then.
    llm.llm_engine.engine_core.shutdown()
    print_results(torch_npu_inductor.report())
    for answer in answers:
        print(f"{answer.prompt}{answer.outputs[0].text}")


if __name__ == "__main__":
    main()
