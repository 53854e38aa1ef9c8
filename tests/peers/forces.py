"""Trains a graph network on forces in PyTorch, and prints what `higher_order.rs` compares with.

$(benches/peers) tests/peers/forces.py >tests/fixtures/forces.json
"""

import json

import torch
from torch import Tensor, nn

ATOMS, NEIGHBORS, WIDTH = 20, 4, 4


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filter = nn.Linear(4, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.energy = nn.Linear(WIDTH, 1)

    def forward(self, points: Tensor) -> Tensor:
        near = torch.cdist(points, points).topk(NEIGHBORS + 1, largest=False).indices[:, 1:]
        offsets = points[near] - points[:, None]
        edges = torch.cat([offsets, (-offsets.norm(dim=2, keepdim=True)).exp()], 2)
        filters = nn.functional.silu(self.filter(edges))
        atoms = self.norm(filters.mean(1))
        atoms = atoms + (self.gate(atoms).tanh()[near] * filters).sum(1)
        return self.energy(nn.functional.gelu(atoms)).sum()


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    model, points = Potential(), torch.rand(ATOMS, 3, requires_grad=True)
    target = torch.randn(ATOMS, 3)
    found = {name: value.flatten().tolist() for name, value in model.state_dict().items()}
    found |= {"points": points.flatten().tolist(), "target": target.flatten().tolist()}
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for step in range(5):
        energy = model(points)
        (slopes,) = torch.autograd.grad(energy, points, create_graph=True)
        loss = nn.functional.mse_loss(-slopes, target) + 0.01 * energy**2
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            found["forces"] = (-slopes).flatten().tolist()
            for name, value in [*model.named_parameters(), ("points", points)]:
                found[f"grad.{name}"] = value.grad.flatten().tolist()
        optimizer.step()
        losses.append(loss.item())
    print(json.dumps(found | {"losses": losses}))


if __name__ == "__main__":
    main()
