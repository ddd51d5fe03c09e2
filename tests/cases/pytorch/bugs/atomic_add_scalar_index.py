import torch


def fn(p, at, q):
    return p.index_put((at,), q * 2.0, accumulate=True)


def inputs():
    g = torch.Generator().manual_seed(3)
    return (
        torch.zeros(1),
        torch.zeros(1, dtype=torch.int64).expand(4000),
        torch.randn(4000, generator=g),
    )
