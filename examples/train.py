"""A plain training script, which knows nothing of amptune. With --amp it runs without an error, and learns nothing.

It finds the bright squares in noisy pictures. Try: amptune search -- python examples/train.py --amp
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SIZE, POINTS = 16, 12544  # a mask's loss is taken at this many points, as in Mask2Former


def pictures(count):
    masks = torch.zeros(count, 1, SIZE, SIZE)
    for mask in masks:
        top, left = torch.randint(SIZE - 6, (2,))
        mask[:, top : top + 6, left : left + 6] = 1
    return TensorDataset(masks + 0.5 * torch.randn_like(masks), masks)


def mask_loss(logits, masks):
    where = torch.randint(SIZE * SIZE, (POINTS,), device=logits.device)
    errors = F.binary_cross_entropy_with_logits(
        logits.flatten(1)[:, where], masks.flatten(1)[:, where], reduction="sum"
    )
    point_count = logits.new_tensor(len(masks)) * POINTS
    return errors / point_count


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--batch-size", type=int, default=8)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    scaler = torch.cuda.amp.GradScaler(enabled=options.amp)
    loader = DataLoader(pictures(256), options.batch_size, shuffle=True)

    for epoch in range(10):
        for images, masks in loader:
            with torch.autocast("cuda", enabled=options.amp):
                loss = mask_loss(model(images.to(device)), masks.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
