"""vLLM on a CPU, for tests and benchmarks: the whole engine, or its scheduler alone."""


def llm(model, **options):
    """A `vllm.LLM` that runs that model's folder on a CPU, in float32. vLLM gets every option."""
    from tools.engines.vllm.rig.engine import OnCpu  # which patches vLLM

    return OnCpu(model, **options)
