"""Other libraries' optimizers, at their best."""

from unittest import mock

import torch

from thalweg.backends.torch.steps.whole import has_fast_bfloat16


class QuickMuon(torch.optim.Muon):
    """torch's always multiplies in bfloat16, which takes 70 times as long on some CPUs. There
    this one has float32."""

    def step(self):
        is_fast = has_fast_bfloat16(self.param_groups[0]["params"][0].device)
        with mock.patch("torch.bfloat16", torch.bfloat16 if is_fast else torch.float32):
            super().step()
