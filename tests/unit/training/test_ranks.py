"""Two gloo processes reach one verdict, whichever of them has the fault."""

import gc
import json
import multiprocessing
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import DTYPES, autocast, batches, relu_mlp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import halfproof as hp
from halfproof.training import ranks

pytestmark = pytest.mark.slow


def train(precision, *, is_sharded=False, fault=None):
    """Only the second rank has the `fault`."""
    fault = fault if dist.get_rank() == 1 else None
    is_low = precision != "fp32"
    model = relu_mlp()
    if is_sharded:
        policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3 if fault == "rate" and is_low else 1e-3)
    for x, y in batches(16, 8)[dist.get_rank() :: 2]:
        optimizer.zero_grad()
        with autocast("fp32" if is_sharded or fault == "fp32" else precision):
            loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
    if fault == "raises" or (fault == "raises in bf16" and is_low):
        raise OSError("no space left")


LOOPS = {
    "ddp": train,
    "fsdp": partial(train, is_sharded=True),
    "one shard drifts": partial(train, is_sharded=True, fault="rate"),
    "one stays in fp32": partial(train, fault="fp32"),
    "one raises in bf16": partial(train, fault="raises in bf16"),
    "one raises": partial(train, fault="raises"),
}


def leaves_early(precision):
    """The first rank waits in a collective that the second never joins."""
    if dist.get_rank() == 1:
        raise OSError("no such file")
    dist.barrier()


def answer(function):
    try:
        result = hp.check_training(hp.Training("digits", function), "bf16")
    except hp.UsageError as error:
        return ["refused", str(error)]
    return [result.cause, result.reason]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    gc.freeze()  # as conftest.py does, to shorten each search of the heap
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    answers = {name: answer(function) for name, function in LOOPS.items()}
    (folder / f"{rank}.json").write_text(json.dumps(answers))

    dist.barrier()
    ranks._WAIT_AFTER_AN_ERROR = timedelta(seconds=0.1)
    (folder / f"{rank}.early").write_text(answer(leaves_early)[1])


def test_both_ranks_give_one_answer_and_neither_is_left_waiting(tmp_path):
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=run_rank, args=(rank, tmp_path)) for rank in (0, 1)]
    for process in processes:
        process.start()
    processes[1].join()
    processes[0].kill()  # as torchrun does, once a rank has given up
    processes[0].join()

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    causes = [cause for cause, _ in first.values()]
    assert causes == [None, None, "drift", "not-low-precision", "error", "refused"]
    assert "on rank 1 it raised OSError: no such file" in (tmp_path / "1.early").read_text()
