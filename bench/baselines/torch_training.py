"""A FilterNet and its training step, as a PyTorch user would write them."""

import numpy as np
import torch

import maxmorph as mm


class TorchNet(torch.nn.Module):
    """`conv2d` with zero padding and a reduction over the units, on (N, C, H, W)."""

    def __init__(self, net, channels_last, always_amax=False):
        super().__init__()
        torch.set_num_threads(mm.get_num_threads())
        self.always_amax, self.equivariant, self.skip = always_amax, net.equivariant, net.skip
        self.channels_last = channels_last
        self.is_convex = [layer.kind == "convex" for layer in net.layers]
        self.unit_counts = [layer.bias.shape[-1] for layer in net.layers]
        self.convolutions = torch.nn.ModuleList()
        for _, weights, bias in net.layers:
            weight = torch.tensor(weights.reshape(bias.size, -1, *weights.shape[-2:]))
            convolution = torch.nn.Conv2d(
                weight.shape[1],
                bias.size,
                weight.shape[2:],
                padding="same",
                bias=not net.equivariant,
            )
            state = {"weight": weight, "bias": torch.tensor(bias.ravel())}
            convolution.load_state_dict(state, strict=False)
            self.convolutions.append(convolution)
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, image):
        values = image
        for index, convolution in enumerate(self.convolutions):
            if self.skip and index:
                values = torch.cat([values, image], 1)
            weight = convolution.weight
            if self.equivariant and torch.is_grad_enabled():
                weight = weight - weight.mean((1, 2, 3), keepdim=True) + 1 / weight[0].numel()
            maps = torch.nn.functional.conv2d(values, weight, convolution.bias, padding="same")
            maps, is_convex = (
                maps.unflatten(1, (-1, self.unit_counts[index])),
                self.is_convex[index],
            )
            if self.channels_last:  # a reduction over the last axis keeps the memory format
                values = self.reduce_units(maps.permute(0, 3, 4, 1, 2), 4, is_convex)
                values = values.permute(0, 3, 1, 2)
            else:
                values = self.reduce_units(maps, 2, is_convex)
        return values

    def reduce_units(self, maps, axis, is_convex):
        # The backward pass of max is faster than that of amax.
        if torch.is_grad_enabled() and not self.always_amax:
            return (maps.max if is_convex else maps.min)(axis).values
        return (maps.amax if is_convex else maps.amin)(axis)


def make_training_step(net, photo, channels_last, device="cpu", compile_mode=None):
    """Return a step on 16 patches of 64×64: new pepper noise, squared error, diagonal Adagrad.

    `photo` is uint8, (H, W) or (H, W, C) with the net's input channels.
    """
    module = TorchNet(net, channels_last).to(device)
    optimizer = torch.optim.Adagrad(module.parameters(), lr=1e-4)
    pixels = torch.from_numpy(np.atleast_3d(photo) / np.float32(255)).to(device)
    windows = pixels.unfold(0, 64, 1).unfold(1, 64, 1)

    def compute_batch_loss():
        rows, columns = (torch.randint(n, (16,), device=device) for n in windows.shape[:2])
        clean = windows[rows, columns]
        corrupted = clean * (torch.rand_like(clean[:, :1]) > 0.5)
        return torch.nn.functional.mse_loss(module(corrupted), clean)

    if compile_mode:
        compute_batch_loss = torch.compile(compute_batch_loss, mode=compile_mode)

    def run_step():
        optimizer.zero_grad()
        loss = compute_batch_loss()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run_step
