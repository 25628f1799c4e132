"""kvpool beside vLLM, SGLang and bare free lists, on the same work, interleaved in one run."""
