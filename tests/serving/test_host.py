"""The environment's guards, on the real vLLM's settings. No engine is started."""

import socket
import sys
from unittest import mock

import psutil
import pytest
from serving import tiny_models
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from torch_npu_inductor.simulator import runtime


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    tiny_models.dense(model := tmp_path_factory.mktemp("model"))

    def configure(*flags):
        given = make_arg_parser(FlexibleArgumentParser()).parse_args(
            ["--model", str(model), "--skip-tokenizer-init", *flags]
        )
        return given, EngineArgs.from_cli_args(given).create_engine_config()

    return configure


def binds_cpus(config):
    from vllm_ascend.ascend_config import init_ascend_config

    return init_ascend_config(config).enable_cpu_binding or config.parallel_config.numa_bind


def device_bytes(config):
    return config.cache_config.resolved_gpu_memory_utilization * runtime.chip().hbm_bytes


def test_a_server_without_flags_spares_the_host(configure):
    given, config = configure()
    assert (given.host, binds_cpus(config)) == ("127.0.0.1", False)
    assert device_bytes(config) <= 2 << 30


def test_flags_that_were_meant_for_a_card_spare_it_too(configure):
    with pytest.warns(UserWarning, match="CPU binding stays off"):
        _, config = configure(
            *("--numa-bind", "--additional-config", '{"enable_cpu_binding": true}'),
            *("--gpu-memory-utilization", "0.9", "--kv-cache-memory-bytes", str(1 << 50)),
        )
    assert not binds_cpus(config)
    asked = device_bytes(config), config.cache_config.kv_cache_memory_bytes
    assert max(asked) <= psutil.virtual_memory().total / 2


def test_a_small_share_of_memory_is_kept(configure):
    _, config = configure("--gpu-memory-utilization", "0.01")
    assert config.cache_config.gpu_memory_utilization == 0.01


def test_the_workers_own_binding_is_refused(configure):
    configure()
    from vllm_ascend import cpu_binding
    from vllm_ascend.worker import worker

    with mock.patch.object(cpu_binding, "CpuAlloc"), pytest.raises(PermissionError):
        worker.bind_cpus(0, npu_id=0)


def test_weight_transfer_knows_its_address_without_a_socket(configure):
    configure()
    from vllm_ascend.distributed.weight_transfer import npu_ipc_engine

    with mock.patch.object(npu_ipc_engine, "socket", spec=socket):
        assert npu_ipc_engine.get_ip() == "127.0.0.1"


@pytest.mark.parametrize(
    "event",
    [
        ("socket.connect", None, ("elsewhere.invalid", 80)),
        ("socket.sendmsg", None, ("elsewhere.invalid", 80)),
        ("socket.bind", None, ("", 80)),
        ("socket.getaddrinfo", "elsewhere.invalid", 80, 0, 0, 0),
        ("socket.gethostbyname", "elsewhere.invalid"),
    ],
    ids=lambda event: event[0],
)
def test_other_hosts_are_refused(event):
    with pytest.raises(PermissionError, match=r"Use 127\.0\.0\.1"):
        sys.audit(*event)  # Only the announcement: there is no socket.
