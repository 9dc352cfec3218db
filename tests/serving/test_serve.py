"""Record, tune offline and replay strictly, with `vllm serve` and its worker process."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests
from compiling import run_python
from serving import tiny_models
from serving.engine import GRAPHS, LIMITS

START_SECONDS = 1800


def completion(model, **environment):
    """Starts a server, and returns its greedy tokens for one prompt."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--dtype=float16"]
    for name, value in (LIMITS | GRAPHS | {"port": port}).items():
        command.append(f"--{name}" if value is True else f"--{name}={json.dumps(value)}")
    variables = os.environ | {"NPU_INDUCTOR_EAGER": "1"} | environment
    with subprocess.Popen(command, env=variables) as server:
        try:
            wait_for_port(port, server)
            request = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0}
            with requests.Session() as client:
                client.trust_env = False  # No proxy.
                url = f"http://127.0.0.1:{port}/v1/completions"
                answer = client.post(url, json=request | {"return_token_ids": True}, timeout=600)
            assert answer.ok, answer.text
            return answer.json()["choices"][0]["token_ids"]
        finally:
            server.terminate()


def wait_for_port(port, server):
    for _ in range(START_SECONDS):
        assert server.poll() is None, "the server has ended"
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(1)
    raise TimeoutError("the server did not start")


def test_record_tune_and_replay_strictly(tmp_path):
    model, path = tmp_path / "model", str(tmp_path / "tuning.json")
    tiny_models.dense(model)
    recorded = completion(model, NPU_INDUCTOR_MODE="record", NPU_INDUCTOR_TUNING_FILE=path)
    run_python("-m", "torch_npu_inductor", "tune", path, "-o", path, "--candidates", "1")
    replayed = completion(
        model,
        NPU_INDUCTOR_MODE="strict",
        NPU_INDUCTOR_TUNING_FILE=path,
        # So the answer can only come from our kernels.
        NPU_INDUCTOR_SIM_FAULTS=json.dumps({"error": "aten::matmul"}),
    )
    assert len(recorded) == 4
    assert replayed == recorded
