"""One request of a trace."""

from typing import NamedTuple


class Arrival(NamedTuple):
    microseconds: int
    input_tokens: int
    output_tokens: int

    @property
    def prompt(self) -> int:
        """Tokens to prefill. An empty prompt still needs its start token."""
        return max(self.input_tokens, 1)

    @property
    def length(self) -> int:
        """Tokens that go through the model: the last output is sampled but never fed back."""
        return self.prompt + max(self.output_tokens - 1, 0)
