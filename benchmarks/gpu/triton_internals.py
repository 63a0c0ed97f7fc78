"""All that the smoke tests assume about the private parts of Triton's interpreter."""

from typing import Any

from triton.runtime import interpreter


def speed_up_interpreter() -> None:
    """Make the interpreter patch `triton.language` once in a launch for each module whose functions are called.

    By itself, it patches the language again at every call of a helper function, which takes half of its time.
    """
    patch_language = interpreter._patch_lang
    run_grid = interpreter.GridExecutor.__call__
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> Any:
        """Only a launch uses what this returns, and its call is always the first."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch(executor: Any, *arguments: Any, **keywords: Any) -> Any:
        patched_modules.clear()  # The last launch has undone its patches.
        return run_grid(executor, *arguments, **keywords)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch
