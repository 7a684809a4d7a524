"""The yardstick for DrQ-v2's update: the same networks and losses in PyTorch.

Prints the seconds of an update, the number of trained weights and PyTorch's version.
"""

import copy
import time
from statistics import median

import torch
from torch import Tensor, nn

BATCH, SIDE, PLANES, SIGHT, SHIFT = 256, 84, 9, 32 * 35 * 35, 4


def head(inputs: int) -> nn.Module:
    hidden = (nn.Linear(inputs, 1024), nn.ReLU(True), nn.Linear(1024, 1024), nn.ReLU(True))
    return nn.Sequential(*hidden, nn.Linear(1024, 1))


def trunk() -> nn.Module:
    return nn.Sequential(nn.Linear(SIGHT, 50), nn.LayerNorm(50), nn.Tanh())


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.twins = trunk(), nn.ModuleList([head(51), head(51)])

    def forward(self, sight: Tensor, action: Tensor) -> Tensor:
        joined = torch.cat([self.trunk(sight), action], dim=1)
        return torch.cat([twin(joined) for twin in self.twins], dim=1)


def shifted(images: Tensor) -> Tensor:
    padded = nn.functional.pad(images, (SHIFT,) * 4, "replicate")
    offsets = torch.randint(2 * SHIFT + 1, (BATCH, 2)).tolist()
    crops = [
        image[:, y : y + SIDE, x : x + SIDE] for image, (y, x) in zip(padded, offsets, strict=True)
    ]
    return torch.stack(crops).float() / 255 - 0.5


def noisy(mean: Tensor) -> Tensor:
    action = mean + (0.2 * torch.randn_like(mean)).clamp(-0.3, 0.3)
    return action + (action.clamp(-1, 1) - action).detach()


def main() -> None:
    shapes = ((PLANES, 2), (32, 1), (32, 1), (32, 1))
    layers = [
        x for inputs, stride in shapes for x in (nn.Conv2d(inputs, 32, 3, stride), nn.ReLU(True))
    ]
    encoder, critic = nn.Sequential(*layers, nn.Flatten()), Critic()
    actor, slow = nn.Sequential(trunk(), head(50), nn.Tanh()), copy.deepcopy(critic)
    judging, acting = [*encoder.parameters(), *critic.parameters()], [*actor.parameters()]
    adams = [torch.optim.Adam(weights, 1e-4) for weights in (judging, acting)]
    now, following = torch.randint(256, (2, BATCH, PLANES, SIDE, SIDE), dtype=torch.uint8)
    action, reward = torch.rand(2, BATCH, 1)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        with torch.no_grad():
            ahead = encoder(shifted(following))
            target = reward + 0.97 * slow(ahead, noisy(actor(ahead))).amin(1, keepdim=True)
        sight = encoder(shifted(now))
        adams[0].zero_grad()
        (critic(sight, action) - target).square().sum(1).mean().backward()
        adams[0].step()
        adams[1].zero_grad()
        sight = sight.detach()
        (-critic(sight, noisy(actor(sight))).amin(1).mean()).backward(inputs=acting)
        adams[1].step()
        with torch.no_grad():
            for old, new in zip(slow.parameters(), critic.parameters(), strict=True):
                old.lerp_(new, 0.01)
        times.append(time.perf_counter() - started)
    print(median(times[1:]), sum(x.numel() for x in judging + acting), torch.__version__)


if __name__ == "__main__":
    main()
