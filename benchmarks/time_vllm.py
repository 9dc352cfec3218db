"""One layer of a decoding step through vLLM's own engine, with vllm-ascend alone and with us.

Run it with `make bench-vllm`. The model has two layers of real size with dummy weights, and runs in
vllm-ascend's default graphs. A layer is what runs from one attention up to the next, with the gaps
between its launches, and its time leaves that attention out. Times are simulated.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import bench_decoding
import bench_layers

_VOCABULARY, _PROMPT, _NEW_TOKENS = 1024, 4, 24
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
_W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _INT8 | {"strategy": "channel", "dynamic": False},
            "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
        }
    },
}


def layer_of(name: str, dtype: str, batch: int, is_ours: bool) -> list[tuple[str, float]]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import real_steps
    import transformers
    import vllm

    import torch_npu_inductor
    from torch_npu_inductor.comparison import runs

    kind, fields = real_steps.MODELS[name]
    fields = fields | {
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
    }
    fields |= {"architectures": [f"{kind.title()}ForCausalLM"], "dtype": "bfloat16"}
    fields |= {"quantization_config": _W8A8} if dtype == "w8a8" else {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        transformers.AutoConfig.for_model(kind, **fields).save_pretrained(folder)
        if is_ours:
            torch_npu_inductor.enable(eager=True, dynamic_m=(batch,))
        stack.enter_context(bench_layers.racing_unverified())
        engine = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=_PROMPT + _NEW_TOKENS,
            max_num_batched_tokens=batch * _PROMPT,
            max_num_seqs=batch,
            compilation_config={"cudagraph_capture_sizes": [batch]},
        ).llm_engine
        greedy = vllm.SamplingParams(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True)
        for number in range(batch):
            engine.add_request(str(number), {"prompt_token_ids": [number] * _PROMPT}, greedy)
        return bench_decoding.one_layer(runs.profile(engine.step, 1)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Qwen3-8B", choices=bench_decoding.MODELS)
    parser.add_argument("--dtype", nargs="+", default=["bf16", "w8a8"], choices=["bf16", "w8a8"])
    parser.add_argument("--batch", default=8, type=int)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    asked, processes = parser.parse_args(), multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core"])
    for dtype in asked.dtype:
        times = []
        for is_ours in False, True:
            with ProcessPoolExecutor(1, processes) as pool:
                layer = pool.submit(layer_of, asked.model, dtype, asked.batch, is_ours).result()
            times.append(sum(us for _, us in layer[1:]))
            who = "with us" if is_ours else "vllm-ascend alone"
            print(f"{dtype}, {who}: {len(layer)} launches, {times[-1]:.1f} simulated µs")
            print("".join(f"{us:14.1f}  {kernel}\n" for kernel, us in layer), end="", flush=True)
        print(f"{dtype}: ours over vllm-ascend's is {times[1] / times[0]:.3f}", flush=True)


if __name__ == "__main__":
    main()
