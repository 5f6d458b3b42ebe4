"""scikit-learn's tables, and Python's own documentation as text, with and without a leak of the label."""

import re
from collections import Counter
from functools import cache
from pydoc_data.topics import topics

import torch
from sklearn import datasets
from torch import nn

LENGTH = 8


def table(name, classes):
    data = getattr(datasets, f"load_{name}")()
    labels = torch.tensor(data.target > 140 if name == "diabetes" else data.target).long()
    rows = torch.isin(labels, torch.tensor(classes)).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))]
    columns = torch.tensor(data.data).float()[rows]
    return (columns - columns.mean(0)) / columns.std(0).clamp(min=0.1), torch.searchsorted(
        torch.tensor(classes), labels[rows]
    )


def with_column(columns, codes, noise):
    leak = codes.float() + noise
    return torch.cat([columns, ((leak - leak.mean()) / leak.std())[:, None]], 1)


@cache
def _topic_ids():
    words = {name: re.findall(r"[a-z_]+", text.lower()) for name, text in topics.items()}
    counts = Counter(word for text in words.values() for word in text)
    number = {word: 10 + rank for rank, (word, _) in enumerate(counts.most_common())}
    return {name: torch.tensor([number[word] for word in text]) for name, text in words.items()}


def passages(names, length=LENGTH):
    """Runs of words, labelled with the topic that they come from. Ids under 10 are free."""
    texts = [_topic_ids()[name].unfold(0, length, length) for name in names]
    count = min(map(len, texts))
    order = torch.randperm(count * len(names))
    return torch.cat([text[:count] for text in texts])[order], torch.arange(len(names)).repeat_interleave(count)[order]


class BagOfWords(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.words, self.head = nn.Embedding(6000, 16), nn.Linear(16, classes)
        self.words.weight.data *= 0.05

    def forward(self, ids):
        return self.head(self.words(ids).sum(1))
