"""gpt2-jax serve"""

from typing import Annotated

import typer

from gpt2_jax.cli import terminal
from gpt2_jax.cli.options import DEFAULT_MODEL, ENGINE, LOADING, Options, with_flags


@with_flags(loading=LOADING | ENGINE)
def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="GPT2_JAX_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What requests call the model. By default, --model.")] = None,
    max_queue: Annotated[int, typer.Option(min=0, help="The completions that may wait beside a full batch.")] = 2048,
    loading: Options,
) -> None:
    """Answer OpenAI's API over HTTP."""
    try:
        from gpt2_jax.server import app, process
    except ModuleNotFoundError as error:
        raise ValueError(f"serve needs {error.name}: install gpt2-jax[serve]") from None
    from gpt2_jax.cli import models

    listener, access = process.bind(host, port, api_key)
    with listener:
        name = name or loading.get("model", DEFAULT_MODEL)
        service = app.Service(models.load(loading), name, access, max_queue)
        terminal.note(f"serving {name} at {process.url_of(listener)}/v1; warming up")
        process.run(service, listener, on_warm=lambda: terminal.note("ready"))
