"""Two language models on IMDB's text: a small one from scratch, and distilgpt2."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from experiments.networks import device_of

WIDTH, HEADS, LAYERS = 64, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.after = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.before(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.after(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(length, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.places.weight))


class Characters:
    """Predicts the next character, in batches of 128 × 48."""

    length, batch = 48, 128

    def __init__(self, lab, seed):
        torch.manual_seed(seed)
        self.batch = lab.pick(4, self.batch, self.batch)
        self.net = self.network().to(device_of(lab))
        self.train, test = (
            self.encoded(text).to(device_of(lab)) for text in (lab.data.x, lab.data.test_x)
        )
        self.rows = len(self.train) - self.length
        starts = np.linspace(0, len(test) - self.length - 1, 8 * self.batch).astype(int)
        self.test = test.unfold(0, self.length + 1, 1)[starts]

    def network(self):
        return Transformer(self.length)

    def encoded(self, text):
        return torch.from_numpy(text)

    def logits(self, tokens):
        return self.net(tokens)

    def loss(self, rows):
        return self._surprise(self.train.unfold(0, self.length + 1, 1)[rows])

    @torch.no_grad()
    def held_out(self):
        return np.mean([self._surprise(part).item() for part in self.test.split(self.batch)])

    def _surprise(self, windows):
        logits = self.logits(windows[:, :-1].long())
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())


class Tuning(Characters):
    """Tunes a published model of 82 million weights, in batches of 4 × 64 tokens."""

    length, batch, name = 64, 4, "distilbert/distilgpt2"

    def network(self):
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self.name).eval()

    def encoded(self, text):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.name, model_max_length=len(text))
        return torch.tensor(tokenizer.encode(text[:1_000_000].tobytes().decode()))

    def logits(self, tokens):
        return self.net(tokens).logits
