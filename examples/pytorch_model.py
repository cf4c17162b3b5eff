"""Train a PyTorch model that has maxout layers beside an ordinary convolution."""

import skimage.data
import torch
from torch import nn

import maxmorph as mm
from maxmorph.torch import Concave, Convex

torch.manual_seed(0)
photo = torch.from_numpy(skimage.data.camera()) / 255
clean = photo.unfold(0, 32, 32).unfold(1, 32, 32).reshape(-1, 1, 32, 32)
training, held_out = clean[::2], clean[1::2]


def damage(patches: torch.Tensor) -> torch.Tensor:
    return patches * (torch.rand_like(patches) > 0.3)


smooth = nn.Conv2d(1, 1, 3, padding=1, padding_mode="replicate")
nn.init.dirac_(smooth.weight)
model = nn.Sequential(Convex(window=5, units=9), Concave(window=5, units=9), smooth)


@torch.no_grad()
def score() -> float:
    return mm.metrics.psnr(model(damage(held_out)), held_out)


print(f"before  {score():.1f} dB")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for _ in range(200):
    batch = training[torch.randint(len(training), (16,))]
    optimizer.zero_grad()
    nn.functional.mse_loss(model(damage(batch)), batch).backward()  # type: ignore[no-untyped-call]
    optimizer.step()
print(f"after   {score():.1f} dB")
