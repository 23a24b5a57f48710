"""El Che in a loop of your own: torchrun --standalone --nproc-per-node 2 examples/own_loop_el_che.py"""

import time

import torch
import torch.distributed as dist

from mpt import ElCheLoop

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(2048, 16)
labels = inputs[:, :4].argmax(1)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

loop = ElCheLoop(model, anchor=4, max_anchor=8)  # in place of DistributedDataParallel and its sampler
steps = 0
for epoch in range(3):
    for indices in loop.batches(len(inputs), batch_size=32, epoch=epoch):
        torch.nn.functional.cross_entropy(model(inputs[indices]), labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
        time.sleep(0.02 * dist.get_rank())  # stands for a slower second device

accuracy = (model(inputs).argmax(1) == labels).float().mean()
print(f"rank {dist.get_rank()}: {steps} steps, accuracy {accuracy:.4f}\n", end="")
dist.destroy_process_group()
