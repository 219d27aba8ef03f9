"""Lets SGLang take `towline://HOST:PORT/NAME` as the path of a model, and of an update."""

__all__ = ["register"]


def register() -> None:
    """Adds Towline's hooks. SGLang calls this in each of its processes, as a plugin."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from ._frontend import resolve_paths, update_weights
    from ._loader import choose_loader, release_version

    register_resolution_hook("handle_model_source_paths")(resolve_paths)
    for target, hook in [
        (
            "managers.tokenizer_manager.TokenizerManager._wait_for_model_update_from_disk",
            update_weights,
        ),
        ("model_loader.loader.get_model_loader", choose_loader),
    ]:
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.update_model_fields",
        release_version,
        HookType.AFTER,
    )
