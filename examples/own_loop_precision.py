"""fp16 with loss scaling in a loop of your own, on a GPU or any CPU."""

import torch

from mpt import LossScaler, Precision

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
precision, scaler = Precision("fp16", device), LossScaler(strategy="auto")
inputs = torch.randn(256, 16, device=device)
labels = inputs[:, :4].argmax(1)

for _ in range(100):
    with precision.forward():
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    with precision.backward():
        result = scaler.minimize(loss, optimizer, max_grad_norm=1.0)

print(result, scaler.statistics, sep="\n")
