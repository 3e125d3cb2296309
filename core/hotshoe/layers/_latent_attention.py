from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from hotshoe.layers._attention import Attention
from hotshoe.layers._model import Cut, ModelContext, WeightedLayer, WeightSpec
from hotshoe.plugin import AttentionInputs, AttentionSpec, Matrix


class LatentAttention(WeightedLayer):
    """Attention whose keys and values are all projections of one latent vector for each token, as in DeepSeek.

    Its weight is that projection: for each head, the part of the key that is not rotated, and then the value. It is
    applied to queries and results instead, so the cache holds only the latent vector and the keys' shared rotated part.
    """

    def __init__(
        self, context: ModelContext, spec: AttentionSpec, *, latent_size: int, rotary_size: int, value_size: int
    ) -> None:
        """`spec` describes the queries: its `head_size` includes `rotary_size`."""
        super().__init__(context)
        self._sizes = [spec.head_size - rotary_size, value_size]
        compressed = replace(spec, kv_heads=1, head_size=latent_size + rotary_size, value_size=latent_size, latent=True)
        self.attention = Attention(context, compressed)
        per_head = sum(self._sizes)
        heads = context.ranks.share(spec.heads, "attention heads")
        cut = Cut(0, (range(heads.start * per_head, heads.stop * per_head),)) if context.ranks.count > 1 else None
        dtype = context.precision.weights or context.precision.activations
        self._weight_spec = WeightSpec(
            "weight", ((spec.heads * per_head, latent_size),), is_matrix=True, cut=cut, dtype=dtype
        )

    def weight_specs(self) -> Sequence[WeightSpec]:
        return (self._weight_spec,)

    def load(self, weights: Mapping[str, Tensor | Matrix]) -> None:
        weight = weights["weight"]
        assert isinstance(weight, Tensor)
        to_keys, to_values = weight.view(-1, sum(self._sizes), weight.shape[1]).split_with_sizes(self._sizes, dim=1)
        self._to_latent = self.context.ops.head_linear(to_keys.mT.contiguous())
        self._to_values = self.context.ops.head_linear(to_values.contiguous())

    def forward(
        self, query: Tensor, rotated_query: Tensor, latent: Tensor, rotated_key: Tensor, inputs: AttentionInputs
    ) -> Tensor:
        """Return [tokens, heads * value size], from the queries' two parts, [tokens, heads, their size].

        `latent` is [tokens, latent size], and `rotated_key` [tokens, 1, rotary size].
        """
        query = self.context.ops.concat(self._to_latent(query), rotated_query)
        key = self.context.ops.concat(latent[:, None], rotated_key)
        latent_size = latent.shape[1]
        mixed = self.attention(query, key, key[..., :latent_size], inputs)
        return self._to_values(mixed.unflatten(1, (-1, latent_size))).flatten(1)
