"""A plugin that vLLM finds by its entry point. `--attention-backend HOCKET` then runs `hocket.ops.attention`."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, perhaps more than once."""
    from vllm.v1.attention.backends import registry

    if "HOCKET" not in registry.AttentionBackendEnum.__members__:
        registry.register_backend("HOCKET", "hocket.vllm._backend.HocketBackend")
