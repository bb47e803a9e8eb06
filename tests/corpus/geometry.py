"""Free functions that other corpus files import by name."""

import torch


def box_iou(a, b):
    area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
    area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    sides = (torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])).clamp(min=0)
    shared = sides[:, 0] * sides[:, 1]
    return shared / (area_a + area_b - shared)


def aspect_penalty(boxes):
    diagonal = boxes.width * boxes.width + boxes.height * boxes.height
    return (boxes.width * boxes.height / diagonal - 0.4).abs()
