"""Two processes on gloo get one process's result. Run as a script, this file starts them."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

import lanec.nn

GOLDENS = Path(__file__).parents[1] / "programs" / "goldens"
CASES = ["llama", "qwen3_next"]  # tied weights; scans, and experts that get no tokens
TOKENS = torch.randint(60, (2, 2, 3), generator=torch.Generator().manual_seed(0))  # steps, sequences, positions


def trained(model, tokens):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in tokens:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    return model


def worker(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results, own = {}, TOKENS[:, rank : rank + 1]
    for case in CASES:
        module = lanec.nn.Module(weights=GOLDENS / case)
        results[case, "ddp"] = trained(torch.nn.parallel.DistributedDataParallel(module), own).module.state_dict()
        module = lanec.nn.Module(weights=GOLDENS / case)
        for layer in module.model.layers:
            fully_shard(layer)
        state = trained(fully_shard(module), own).state_dict()
        results[case, "fsdp"] = {name: x.full_tensor() for name, x in state.items()}
    module.reset_parameters()
    results["reset"] = module.state_dict()["model.layers.0.linear_attn.A_log"].full_tensor()
    torch.save(results, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)
    results = torch.load(tmp_path / "1.pt")
    for case in CASES:
        alone = trained(lanec.nn.Module(weights=GOLDENS / case), TOKENS).state_dict()
        for kind in ("ddp", "fsdp"):
            torch.testing.assert_close(results[case, kind], alone, rtol=0, atol=1e-4)
    assert ((results["reset"] >= 0) & (results["reset"].exp() <= 16)).all()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, sys.argv[1:], nprocs=2, start_method="fork")
