"""Imports the library once, then forks four gloo ranks and the manual's examples. Each writes what it saw as JSON."""

import gc
import importlib
import json
import multiprocessing
import os
import re
import socket
import sys
import traceback
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

WORLD_SIZE = 4
MANUAL = Path(__file__).parents[2] / "docs" / "library.md"
EXAMPLES = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def save(name, result):
    Path(f"{name}.json").write_text(json.dumps(result))


def import_library():
    effects = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            effects.append(str(func))
            return func(*args, **(kwargs or {}))

    def watch_cuda(frame, event, _):
        starters = ("is_available", "device_count", "_lazy_init")
        if event == "call" and frame.f_code.co_name in starters and frame.f_globals is vars(torch.cuda):
            effects.append(f"torch.cuda.{frame.f_code.co_name}")

    threads = psutil.Process().num_threads()
    with Recorder():
        sys.setprofile(watch_cuda)
        seeding, *_ = [importlib.import_module(f"harness.{name}") for name in ("seeding", "metrics", "throughput")]
        seeding.read_settings()
        sys.setprofile(None)
    save("import", {"effects": effects, "new_threads": psutil.Process().num_threads() - threads})


def switch_off():
    from harness.seeding import read_settings, set_determinism

    before = read_settings(), dict(os.environ)
    set_determinism("off")
    unchanged = before == (read_settings(), dict(os.environ))
    torch.backends.fp32_precision = "ieee"  # reaches cuDNN only if nobody has written cuDNN's own switches
    save("off", {"unchanged": unchanged, "cudnn_conv": torch.backends.cudnn.conv.fp32_precision})


def run_example(index):
    try:
        exec(compile(EXAMPLES[index], f"example {index}", "exec"), {"__name__": "__main__"})
        save(f"example-{index}", "ok")
    except Exception:
        save(f"example-{index}", traceback.format_exc())


def run_rank(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2), WORLD_SIZE=str(WORLD_SIZE))  # as on two nodes
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    from rank_cases import CASES

    save(f"rank-{rank}", {case.__name__: case(rank) for case in CASES})
    for example in EXAMPLES:
        if "run.mesh" in example:  # the one that the manual says runs under a launcher
            exec(example, {})
    dist.barrier()


def main():
    import_library()
    gc.freeze()
    listener = socket.create_server(("127.0.0.1", 0))  # a TCPStore's own socket would listen on every interface
    port = listener.getsockname()[1]
    jobs = [(switch_off, ())]
    jobs += [(run_rank, (rank, port)) for rank in range(WORLD_SIZE)]
    jobs += [(run_example, (index,)) for index in range(len(EXAMPLES))]
    children = [multiprocessing.get_context("fork").Process(target=job, args=args) for job, args in jobs]
    for child in children:
        child.start()
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    try:
        for child in children:
            child.join(120)
            assert child.exitcode == 0, f"{child} failed or hung"
    finally:
        for child in children:
            child.kill()


if __name__ == "__main__":
    main()
