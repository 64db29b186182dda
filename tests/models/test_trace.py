import torch
from torch import nn

from houghnet.models.backbones.detr import Attention, Detr
from houghnet.models.backbones.detr_trace import trace_logits


def test_a_cells_term_is_what_it_adds_to_the_logits_while_all_else_is_held(monkeypatch):
    torch.manual_seed(0)
    detr, memory, weights = Detr.pretrained(), torch.randn(1, 256, 3, 4), torch.randn(1, 100, 92)
    terms = trace_logits(detr, memory, weights)

    def held_norm(self, x):
        scale = (x.var(-1, correction=0, keepdim=True) + self.eps).rsqrt().detach()
        return (x - x.mean(-1, keepdim=True)) * scale * self.weight + self.bias

    attention = Attention.weights
    monkeypatch.setattr(Attention, "weights", lambda *inputs: attention(*inputs).detach())
    monkeypatch.setattr(nn.LayerNorm, "forward", held_norm)
    (detr.decode(memory.requires_grad_())[0] * weights).sum().backward()
    torch.testing.assert_close(terms, (memory.grad * memory).sum(1), rtol=1e-3, atol=1e-3)
    assert terms.abs().mean() > 0.1
