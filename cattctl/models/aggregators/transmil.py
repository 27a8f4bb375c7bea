"""TransMIL (Shao and others, 2021): two Nyström layers over a square of tiles, read through a class token."""

import copy

import torch
from torch import Tensor, nn

from cattctl.models.aggregators.aggregator import Aggregator, Bags, Explained, Logits
from cattctl.models.aggregators.causal_branches import Catt, CausalBranch
from cattctl.models.aggregators.nystrom import HEAD, HEADS, WIDTH, Attended, Keep, Nystrom
from cattctl.models.standardiser import Standardiser, linear

KERNELS = (7, 5, 3)  # the sides of the position filters, largest first


class Transmil(Aggregator):
    """A transformer over the tiles in their order, whose class token is the pooled vector."""

    ordered = True

    def __init__(self, width: int, outputs: int, branch: CausalBranch | None = None, keep: Keep = "last") -> None:
        super().__init__(width, outputs, branch, WIDTH)
        self.embed = nn.Sequential(nn.Linear(width, WIDTH), nn.ReLU())
        self.trunk = _Trunk(keep)
        self.norm = nn.LayerNorm(WIDTH)
        self.global_norm = nn.LayerNorm(WIDTH) if self.catt else None  # of the causal vector

    def forward(self, bags: Bags) -> Logits:
        embedded = self.embed(bags.tiles)
        squares = [bag.index_select(0, _square(bag)) for bag in embedded.split(bags.sizes)]
        tokens, _ = self.trunk(squares)
        causal = None
        if self.branch and self.catt and self.global_norm:
            keys, values, bias = self.keys_and_values(self.branch, self.catt)
            attending = self.trunk.first.norm(embedded) if self.branch.shared else bags.tiles
            entry_attention = _softmax_by_head(attending @ keys, self.branch.size)
            even_weights = bags.outside().softmax(-1)
            causal = self.global_norm(even_weights @ entry_attention @ values + bias)
        return self.classify(self.norm(tokens)[:, None], causal)

    def keys_and_values(self, branch: CausalBranch, catt: Catt) -> tuple[Tensor, Tensor, Tensor]:
        """Return the keys and values of CATT's entries, and a bias.

        A shared branch takes them from the first layer, so it has keys and values for each head, side by side.
        """
        if not branch.shared:
            keys, values = catt.keys_and_values()
            return keys, values, catt.dictionary.new_zeros(WIDTH)
        layer = self.trunk.first
        projected = layer.project(self.embed(catt.dictionary))
        _, keys, values = projected.view(-1, 3, HEADS, HEAD).unbind(1)
        query_weight = layer.qkv.weight[:WIDTH].view(HEADS, HEAD, WIDTH)
        out_weight = layer.out.weight.view(WIDTH, HEADS, HEAD)
        keys = torch.einsum("hcw,khc->whk", query_weight, keys) * HEAD**-0.5
        values = torch.einsum("whc,khc->hkw", out_weight, values)
        return keys.flatten(1), values.flatten(0, 1), layer.out.bias

    def fold(self, standardiser: Standardiser) -> nn.Module:
        return _FoldedTransmil(self, standardiser)


class _Trunk(nn.Module):
    """The two attention layers, with the position filters (PPEG) between them."""

    def __init__(self, keep: Keep) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, WIDTH))
        self.first = Nystrom(keep)
        self.second = Nystrom(keep)
        self.position = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, size, groups=WIDTH) for size in KERNELS)

    def forward(self, squares: list[Tensor]) -> tuple[Tensor, tuple[Attended, Attended]]:
        """Return each bag's final class token, and what the two layers attended to in the last bag."""
        counts = [square.shape[0] + 1 for square in squares]
        tokens = torch.cat([part for square in squares for part in (self.token, square)])

        update, first = _apply_layer(self.first, tokens, counts, class_only=False)
        tokens = tokens + update

        kernel, bias = self._position_filter()
        bags = [_with_positions(bag, kernel, bias) for bag in _split(tokens, counts)]

        update, second = _apply_layer(self.second, torch.cat(bags), counts, class_only=True)
        class_tokens = torch.cat([bag[:1] for bag in bags])
        return class_tokens + update, (first, second)

    def _position_filter(self) -> tuple[Tensor, Tensor]:
        """Return the kernel and bias of one convolution that does the work of all three."""
        kernels = []
        biases: list[Tensor] = []
        for size, layer in zip(KERNELS, self.position, strict=True):
            border = (KERNELS[0] - size) // 2
            kernels.append(nn.functional.pad(layer.get_parameter("weight"), [border] * 4))
            biases.append(layer.get_parameter("bias"))
        return torch.stack(kernels).sum(0), torch.stack(biases).sum(0)


def _apply_layer(layer: Nystrom, tokens: Tensor, counts: list[int], class_only: bool) -> tuple[Tensor, Attended]:
    """Return what a layer adds to the tokens of all bags, and what it attended to in the last bag."""
    attended = [layer.attend(bag, class_only) for bag in _split(layer.project(tokens), counts)]
    rows = torch.cat([bag.rows for bag in attended])
    return layer.dropout(layer.out(rows)), attended[-1]


class _FoldedTransmil(nn.Module):
    """Given its attention and the scale of its last norm, the class token is linear in the tokens' values.

    That is what gives each tile a share of the logits.
    """

    def __init__(self, transmil: Transmil, standardiser: Standardiser) -> None:
        super().__init__()
        pooled_weight, causal_weight = transmil.classifier_halves()
        branch = transmil.branch
        self.branch = branch
        self.embed = standardiser.before(transmil.embed)
        self.trunk = copy.deepcopy(transmil.trunk)
        self.bias = nn.Parameter(transmil.classifier.bias.detach().clone())
        self.norm = copy.deepcopy(transmil.norm)
        self.pooled_classifier = linear(pooled_weight)

        through = _through_norm(transmil.norm, pooled_weight)
        self.token_votes = nn.ParameterList()
        for layer in (transmil.trunk.first, transmil.trunk.second):
            self.token_votes.append((layer.out.weight.T @ through).view(HEADS, HEAD, -1).detach())

        self.back_door = None
        if transmil.ibmil:
            self.back_door = linear(*transmil.ibmil.scores())
            self.entry_votes = nn.Parameter((transmil.ibmil.dictionary @ causal_weight.T).detach())
        if branch and transmil.catt and transmil.global_norm:
            keys, values, bias = transmil.keys_and_values(branch, transmil.catt)
            scores = linear(keys.T) if branch.shared else standardiser.linear(keys.T)
            votes = values @ _through_norm(transmil.global_norm, causal_weight)
            self.entries = EntryAttention(scores, votes, branch.size)
            self.values = linear(values.T, bias)
            self.causal_norm = copy.deepcopy(transmil.global_norm)
            self.causal_classifier = linear(causal_weight)

    def forward(self, bag: Tensor) -> Explained:
        embedded = self.embed(bag)
        tokens, (first, second) = self.trunk([embedded.index_select(0, _square(bag))])
        token = tokens[0]
        shares = _token_shares(first, self.token_votes[0]) + _token_shares(second, self.token_votes[1])
        evidence = _by_tile(shares, bag.shape[0]) / _norm_scale(token, self.norm)
        pooled = self.norm(token)
        logits = self.bias + self.pooled_classifier(pooled)
        dictionary = None
        if self.back_door:
            mix = self.back_door(pooled[None]).softmax(-1)[0]  # TensorRT refuses a 1-D softmax
            votes = mix @ self.entry_votes
            logits = logits + votes
            evidence = evidence + _evenly(bag) * votes
        elif self.branch:
            attending = self.trunk.first.norm(embedded) if self.branch.shared else bag
            mix, entry_shares = self.entries(attending)
            causal = self.values(mix)
            logits = logits + self.causal_classifier(self.causal_norm(causal))
            evidence = evidence + entry_shares / _norm_scale(causal, self.causal_norm)
            dictionary = mix.reshape(-1, self.branch.size).mean(0, keepdim=True)
        attention = _by_tile(second.weights.mean(0)[:, None], bag.shape[0])[:, 0]
        return Explained(Logits(logits), evidence, attention, dictionary=dictionary)


class EntryAttention(nn.Module):
    """TransMIL's CATT branch, folded."""

    def __init__(self, keys: nn.Linear, votes: Tensor, size: int) -> None:
        super().__init__()
        self.keys = keys
        self.votes = nn.Parameter(votes.detach())
        self.size = size

    def forward(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bag's mean attention to the entries, and each tile's share of their votes."""
        attention = _softmax_by_head(self.keys(source), self.size) * _evenly(source)
        return attention.sum(0), attention @ self.votes


def _softmax_by_head(scores: Tensor, entries: int) -> Tensor:
    """Take the softmax over each head's entries, where the heads lie side by side."""
    return torch.unflatten(scores, 1, (-1, entries)).softmax(-1).flatten(1)


def _token_shares(layer: Attended, votes: Tensor) -> Tensor:
    """Return what each token adds to the logits through one layer, before the last norm's scale."""
    return (layer.weights[..., None] * (layer.values @ votes)).sum(0)


def _evenly(bag: Tensor) -> Tensor:
    """Return a column that holds 1 / N for each of a bag's N tiles."""
    return torch.zeros_like(bag[:, :1]).softmax(0)


def _side(tiles: int) -> int:
    """Return the side of the smallest square that holds so many tiles, in a form that stays symbolic at export."""
    return torch.sym_int(torch.sym_sqrt(tiles - 1)) + 1  # type: ignore[no-any-return]


def _square(bag: Tensor) -> Tensor:
    """Return the tile numbers that fill the square: all of them, and then the first ones again."""
    tiles = bag.shape[0]
    numbers = torch.arange(_side(tiles) * _side(tiles), device=bag.device)
    return torch.where(numbers < tiles, numbers, numbers - tiles)


def _by_tile(shares: Tensor, tiles: int) -> Tensor:
    """Add each tile's share to its repeat's. Row 0 is the class token's own, which is no tile's."""
    rows = torch.arange(1, tiles + 1, device=shares.device)
    repeats = (rows + tiles).clamp(max=shares.shape[0])  # a tile with no repeat reads the padded zero row
    with_zero_row = nn.functional.pad(shares, (0, 0, 0, 1))
    return shares.index_select(0, rows) + with_zero_row.index_select(0, repeats)


def _split(rows: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
    """Split rows into bags. One bag is left as it is, which keeps the operator out of an exported graph."""
    if len(counts) == 1:
        return (rows,)
    return tuple(rows.split(counts))


def _with_positions(tokens: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Lay the tiles' tokens out as a square, and add the position filter's output to them."""
    side = _side(tokens.shape[0] - 1)
    image = tokens[1:].reshape(1, side, side, WIDTH).permute(0, 3, 1, 2)
    image = image + nn.functional.conv2d(image, kernel, bias, padding=KERNELS[0] // 2, groups=WIDTH)
    return torch.cat([tokens[:1], image.permute(0, 2, 3, 1).reshape(-1, WIDTH)])


def _through_norm(norm: nn.LayerNorm, classifier: Tensor) -> Tensor:
    """Return what a vector adds to the logits through `norm`, times that norm's scale: (WIDTH, outputs)."""
    weight = classifier * norm.weight
    return (weight - weight.mean(1, keepdim=True)).T


def _norm_scale(vector: Tensor, norm: nn.LayerNorm) -> Tensor:
    """Return the number by which `norm` divides this vector."""
    variance = (vector - vector.mean()).square().mean()
    return (variance + norm.eps).sqrt()
