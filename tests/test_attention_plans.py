"""cuDNN's backward, here a stand-in, must get one layout of the gradient for each layout of its other operands."""

import math

import torch

from fusecut.runtime import attention_plans


def test_each_plan_keeps_the_layouts_that_it_first_got(monkeypatch):
    monkeypatch.setattr(attention_plans.BACKWARD, "_op", lambda *args: args)
    monkeypatch.setattr(attention_plans, "_layouts", {})
    query, heads_inside = torch.randn(2, 3, 4, 8), torch.randn(2, 4, 3, 8).transpose(1, 2)

    def passed(gradient, query=query, dropout=0.0):
        args = attention_plans.backward(gradient, *[query] * 4, *[None] * 8, dropout, False)
        assert torch.equal(args[0], gradient) and args[4] is query and args[13] == dropout
        assert dropout or math.copysign(1, args[13]) < 0
        return args[0]

    assert passed(heads_inside) is heads_inside
    misaligned = torch.randn(193)[1:].view(2, 4, 3, 8).transpose(1, 2)
    for other in (query, torch.randn(2, 4, 5, 8).transpose(1, 2)[:, :3], query[:1].expand_as(query), misaligned):
        assert passed(other, dropout=0.1).stride() == heads_inside.stride() and passed(other).data_ptr() % 16 == 0
    assert passed(query, heads_inside) is query
