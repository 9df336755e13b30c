"""A user's file: samples with three inputs, and a model for each way to take them."""

import torch
from torch import nn


def load():
    ids, age = torch.randint(8, (300, 5)), torch.randn(300)
    mask = torch.arange(5) < torch.randint(1, 6, (300, 1))
    y = ((ids == 0) & mask).any(1) | (age > 1)
    return [({"ids": ids[i], "mask": mask[i], "age": age[i]}, int(y[i])) for i in range(300)]


class ByName(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(9, num_classes)

    def forward(self, ids, mask, age):
        words = (self.embed(ids) * mask[..., None]).sum(1)
        return self.head(torch.cat([words, age[:, None]], dim=1))


class OneDict(ByName):
    def forward(self, batch):
        assert type(batch) is dict
        return super().forward(batch.pop("ids"), batch["mask"], batch["age"])
