"""TensorBoard's entry point. Every start of TensorBoard imports it, so the rest waits for the first request."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin

from monitor.paths import expanded

if TYPE_CHECKING:
    from monitor.board.routes import Routes


class TrainerMonPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    plugin_name = "trainermon"

    def __init__(self, context: base_plugin.TBContext) -> None:
        # It is empty under --logdir_spec, and must not then stand for the working directory.
        self._logdir = expanded(context.logdir).absolute() if context.logdir else None

    @cached_property
    def _routes(self) -> Routes:
        from monitor.board.routes import Routes

        return Routes(self._logdir)

    def get_plugin_apps(self) -> dict[str, Callable[..., Iterable[bytes]]]:
        return {"/*": self._serve}

    def is_active(self) -> bool:
        return bool(self._routes.runs.names())

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/page/main.js", tab_name="TrainerMon", disable_reload=True)

    def _serve(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        return self._routes.answer(environ)(environ, start_response)
