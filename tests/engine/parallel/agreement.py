def assert_same_logprobs(results, expected):
    """Both have logprobs for their prompts too."""
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
        rows = ([*each.prompt_logprobs[1:], *each.outputs[0].logprobs] for each in (ours, theirs))
        for row, other in zip(*rows, strict=True):
            assert all(abs(row[token].logprob - other[token].logprob) < 1e-3 for token in other)
