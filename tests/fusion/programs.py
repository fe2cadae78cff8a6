"""Random programs of views, mutation, casts, broadcasting and reductions, all exact."""

import random

import torch

DTYPES = [torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
SIZES = [1, 2, 3, 4, 6, 12, 37]


class Program:
    """The same seed makes the same calls. What raises is part of the result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.errors = []
        self.pool = [self.fresh(self.random.choices(SIZES, k=self.random.randint(1, 4)))]

    def run(self, length):
        kinds = [self.unary, self.binary, self.binary, self.view, self.view] * 2
        kinds += [self.reduce, self.reduce, self.cat, self.cat, self.mutate, self.select, self.cast]
        for step in range(length):
            try:
                self.pool.append(self.random.choice(kinds)(self.pick()))
            except (RuntimeError, IndexError, TypeError) as error:
                self.errors.append((step, type(error), str(error).partition("\n")[0]))
            if len(self.pool) > 1 and self.random.random() < 0.75:
                del self.pool[self.random.randrange(max(len(self.pool) - 3, 0), len(self.pool) - 1)]
        return self.pool

    def pick(self):
        return self.pool[-1] if self.random.random() < 0.7 else self.random.choice(self.pool)

    def dim(self, x):
        return self.random.choice([-1, self.random.randrange(max(x.ndim, 1))])

    def fresh(self, shape):
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        values = torch.randn([shape[dim] for dim in order], generator=self.generator) * 4
        dtype = self.random.choice(DTYPES)
        values = values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)
        return values.permute([order.index(dim) for dim in range(len(shape))])

    def partner(self, x):
        roll = self.random.random()
        if roll < 0.25:
            return self.random.choice([2, -3, 0.3, 1.0, 0, True, 300])
        if roll < 0.65:
            return self.random.choice(self.pool)
        shape = [size if self.random.random() < 0.7 else 1 for size in x.shape]
        return self.fresh(shape[self.random.choice([0, 0, 1, 2]) :])

    def unary(self, x):
        name = self.random.choice(["neg", "abs", "relu", "floor", "square", "clone", "contiguous"])
        return getattr(x, name)()

    def binary(self, x):
        name = self.random.choice(["add", "add", "sub", "mul", "mul", "gt", "eq", "maximum", "div"])
        other = self.partner(x)
        return getattr(x, name)(abs(other) + 1 if name == "div" else other)

    def select(self, x):
        if self.random.random() < 0.5:
            return x.masked_fill(x > self.partner(x), self.random.choice([0, -1.5, 1e6]))
        return torch.where(x < 1, x, self.partner(x))

    def cast(self, x):
        dtype = self.random.choice(DTYPES)
        return (x if dtype.is_floating_point else x.clamp(0, 100)).to(dtype)

    def view(self, x):
        dim, other = self.dim(x), self.dim(x)
        start, step = self.random.randrange(3), self.random.choice([1, 1, 2])
        views = [
            lambda: x.transpose(dim, other),
            lambda: x[(slice(None),) * (dim % max(x.ndim, 1)) + (slice(start, None, step),)],
            lambda: x[..., : max(x.shape[-1] // 2, 1)],
            lambda: x.select(dim, 0),
            lambda: x.unsqueeze(dim),
            lambda: x.unsqueeze(0).expand(2, *x.shape),
            lambda: x.reshape(-1),
            lambda: x.reshape(-1, x.shape[-1]),
            lambda: x.view(2, -1),
            lambda: x.unflatten(dim, (2, -1)),
            lambda: x.chunk(2, dim)[-1],
            x.diagonal,
            x.squeeze,
        ]
        return self.random.choice(views)()

    def reduce(self, x):
        dim, keepdim = self.dim(x), self.random.random() < 0.7
        dims = self.random.choice([dim, dim, (-1, -2), ()])
        reductions = [
            lambda: x.amax(dims, keepdim),
            lambda: x.min(dim, keepdim).values,
            lambda: x.max(dim, keepdim).indices,
            lambda: x.clamp(-1, 1).round().float().sum(dims, keepdim),
            lambda: x - x.amin(dim, keepdim),
        ]
        return self.random.choice(reductions)()

    def cat(self, x):
        parts = [x, self.random.choice([-x, x * 2, self.fresh(list(x.shape)), self.pick()])]
        self.random.shuffle(parts)
        return torch.cat(parts, self.dim(x)) if x.numel() < 5000 else x

    def mutate(self, x):
        other = self.partner(x)
        if any(step == 0 and size > 1 for step, size in zip(x.stride(), x.shape, strict=True)):
            return x
        other = other.clone() if torch.is_tensor(other) else other
        mutations = [
            lambda: x.add_(other),
            lambda: x.mul_(other),
            x.relu_,
            lambda: x.masked_fill_(x > 1, 0),
            lambda: x[..., :1].fill_(0),
            lambda: x.transpose_(0, -1),
            lambda: torch.sub(x, other, out=x) if torch.is_tensor(other) and not other.ndim else x,
        ]
        return self.random.choice(mutations)()
