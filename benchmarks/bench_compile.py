"""What compiling each example model costs with enable(), beside torch_npu alone.

Every run is a process of its own that runs the example unchanged. The fastest warm one counts.
Name examples as arguments to run only those.
"""

import contextlib
import io
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
from operator import itemgetter
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = ["generate_text", "llama_bf16", "classify_image", "train_transformer"]
WARM_RUNS = 2
BUILT = "npu_kernels/*/kernel.so"


def watch(example, enabled):
    """Runs the example, and prints what it cost as JSON."""
    import torch
    from torch._inductor import select_algorithm

    import torch_npu_inductor

    select_algorithm.PRINT_AUTOTUNE = False
    if not enabled:
        torch_npu_inductor.enable = lambda **_: None
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    compiles = torch._dynamo.utils.get_compilation_metrics()
    results = torch_npu_inductor.report()
    saved = torch.compiler.save_cache_artifacts()
    figures = {
        "matches": " match eager" in printed.getvalue(),
        "compile_s": sum(metrics.duration_us or 0 for metrics in compiles) / 1e6,
        "device_mib": torch.npu.max_memory_allocated() / 2**20,
        "kept": len(saved[1].artifacts.get("npu_kernel", ())) if saved else 0,
        "host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
        "matmuls": len(results),
        "catlass": sum(result.backend == "catlass" for result in results),
    }
    print(json.dumps(figures))


def run(example, enabled, cache):
    done = subprocess.run(
        [sys.executable, __file__, "--watch", example, str(int(enabled))],
        # torch_npu alone cannot compile these models where CI is set.
        env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "CI": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])
    assert figures["matches"], f"{example} differs from eager."
    return figures


def report(example):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        caches = {True: ours, False: theirs}
        # In turn, so that a slow spell of the host falls on both.
        colds, *warms = (
            {enabled: run(example, enabled, cache) for enabled, cache in caches.items()}
            for _ in range(1 + WARM_RUNS)
        )
        binaries = {
            enabled: len(list(Path(cache).glob(BUILT))) for enabled, cache in caches.items()
        }
    found = {}
    for enabled, cold in colds.items():
        built = binaries[enabled]
        warm = found[enabled] = min((each[enabled] for each in warms), key=itemgetter("compile_s"))
        print(
            f"{example:18} {'enable()' if enabled else 'torch_npu':9} "
            f"{cold['compile_s']:6.1f} {warm['compile_s']:6.1f} {built:5} {warm['kept']:4} "
            f"{cold['device_mib']:7.0f} {warm['device_mib']:7.0f} {cold['host_mib']:7.0f} "
            f"{warm['catlass']:4}/{warm['matmuls']}",
            flush=True,
        )
    cold, warm = (runs[True]["compile_s"] / runs[False]["compile_s"] for runs in (colds, found))
    print(f"{'':18} cold compile ×{cold:.2f} (target 1.5), warm compile ×{warm:.2f} (1.1)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--watch"]:
        watch(sys.argv[2], sys.argv[3] == "1")
    else:
        print("Compile s; binaries (targets 80, 24); peak MiB")
        print(f"{'':28}   cold   warm built kept dev cold    warm    host CATLASS")
        for name in sys.argv[1:] or MODELS:
            report(name)
