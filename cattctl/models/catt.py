"""The global branch of causal attention: each tile attends to a dictionary of training slides."""

import torch
from torch import Tensor, nn

from cattctl.models.aggregator import Graft


class Catt(nn.Module):
    def __init__(self, graft: Graft, width: int, value_width: int) -> None:
        super().__init__()
        self.graft = graft
        self.dictionary = nn.Parameter(torch.zeros(graft.size, width), requires_grad=graft.learn_dictionary)
        if not graft.shared:
            self.w_q, self.w_k, self.w_v = (
                nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, columns)))
                for columns in (width, width, value_width)
            )

    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """M and U, so that P = softmax(H M) and the global vector is R U. No tile meets a width x width matrix."""
        scale = self.dictionary.shape[1] ** -0.5 if self.graft.scaled else 1.0
        return self.w_q @ (scale * self.dictionary @ self.w_k).T, self.dictionary @ self.w_v

    def combine(self, local: Tensor, global_: Tensor) -> Tensor:
        if self.graft.combine == "concat":
            return torch.cat([local, global_], -1)
        return local + global_ if self.graft.combine == "add" else local - global_

    def split(self, classifier: Tensor) -> tuple[Tensor, Tensor]:
        """The weights that a classifier of the combined vector puts on the local one, and on the global one."""
        if self.graft.combine == "concat":
            local, global_ = classifier.chunk(2, -1)
            return local, global_
        return classifier, classifier if self.graft.combine == "add" else -classifier
