"""Which tokens each step computes, and which KV cache blocks hold them."""
