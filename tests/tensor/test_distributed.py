"""Each process trains on its share of a batch, and must get the gradients that one plain model gets from all of it.

pytest starts this same file under torchrun: two processes on the CPU, or one on a GPU with NCCL.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tensor.cases import torch
from tests.tensor.test_accelerate import batch, pair
from tests.tensor.test_torch import needs_pytorch_on_the_gpu  # noqa: F401

ROOT = Path(__file__).parents[2]


def sharded(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh(device, (torch.distributed.get_world_size(),))
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=mesh)
    return model


def train(device):
    inputs, rank, size = batch("plain", device), torch.distributed.get_rank(), torch.distributed.get_world_size()
    for wrap in sharded, lambda model, _: torch.nn.parallel.DistributedDataParallel(model):
        for family in "llama", "qwen3":
            ours, theirs = pair(family, device)
            if family == "qwen3":
                ours.gradient_checkpointing_enable()
            ours = wrap(ours, device)
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (ours, theirs)]
            for _ in range(2):
                results = ours(**{name: each[rank::size] for name, each in inputs.items()})
                assert not isinstance(results.logits, torch.Tensor)
                results.loss.backward()
                theirs(**inputs).loss.backward()
                for mine, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
                    whole = mine.grad.full_tensor() if wrap is sharded else mine.grad
                    torch.testing.assert_close(whole, wanted.grad, rtol=1e-3, atol=1e-4)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()


def torchrun(device, *program):
    start = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    settings = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo" if sys.platform == "linux" else "lo0")
    settings |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [*start, f"--nproc-per-node={2 if device == 'cpu' else 1}", *program]
    child = subprocess.run(command, env=os.environ | settings, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-6000:]


@pytest.mark.slow
def test_ddp_and_fsdp2(device):
    torchrun(device, "-m", "tests.tensor.test_distributed", device)


@pytest.mark.slow
def test_the_manuals_script(device, tmp_path):
    page = (ROOT / "docs" / "pytorch.md").read_text(encoding="utf-8")
    (script := tmp_path / "train.py").write_text(page.split("```py\n")[1].split("```")[0], encoding="utf-8")
    torchrun(device, script)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo" if sys.argv[1] == "cpu" else "nccl")
    train(sys.argv[1])
    torch.distributed.barrier()  # Gloo can abort if Python exits while its threads are still freeing a backward pass
    torch.distributed.destroy_process_group()
