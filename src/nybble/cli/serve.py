"""`nybble serve`: OpenAI's API over HTTP."""

import sys
from pathlib import Path
from socket import socket
from typing import Annotated

from typer import Option

from nybble.cli import options
from nybble.errors import InputError, ResourceError
from nybble.progress import printable

Names = list[str] | None


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8080,
    api_key: Annotated[str | None, Option(envvar="NYBBLE_API_KEY", help="Require this bearer token.")] = None,
    allow_origin: Annotated[Names, Option(help="Let pages from this origin call. May be repeated.")] = None,
    allow_host: Annotated[Names, Option(help="Accept this host name on loopback. May be repeated.")] = None,
    max_body: Annotated[int, Option(min=1, help="Largest request body, in MiB.")] = 4,
    max_queue: Annotated[int, Option(min=1, help="Most sequences running or waiting.")] = 256,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, help="Most sequences running.")] = 64,
    shutdown_seconds: Annotated[int, Option(min=0, help="Time for open requests to finish after SIGTERM.")] = 5,
    chat_template_file: Annotated[Path | None, Option(help="A Jinja template to use instead of the model's.")] = None,
    context: options.Context = None,
    cache_tokens: Annotated[int | None, Option(min=1, help="Tokens in the KV cache, for all sequences.")] = None,
    kv_type: options.KvType = "f16",
    device: options.Device = "auto",
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = False,
    n_cpu_moe: options.SomeCpuMoe = None,
    tensor_parallel: options.TensorParallel = None,
    precision: options.Precision = "fast",
    deterministic: options.Deterministic = False,
    threads: options.Threads = None,
    lora: options.Lora = None,
) -> None:
    """Serve a model through OpenAI's API."""
    if api_key is not None and not api_key.strip():
        raise InputError("the API key is empty")
    if not host:
        raise InputError("the host is empty: 0.0.0.0 listens on every address")
    template = options.read_text(chat_template_file) if chat_template_file else None
    header = options.open_model(
        model, device, context=context, kv_type=kv_type, cache_tokens=cache_tokens, max_sequences=parallel
    )
    from nybble.devices.launch import is_follower

    try:
        from nybble import server
    except ModuleNotFoundError as error:
        raise ResourceError(f"the server needs {error.name}: install nybble[server]") from error

    origins = [origin.lower().removesuffix("/") for origin in allow_origin or ()]
    hosts = [name.lower() for name in (host, *(allow_host or ()))]
    access = server.Access(api_key and api_key.strip(), origins, hosts)
    limits = server.Limits(max_body << 20, max_queue, shutdown_seconds)
    with (
        # First, so that a busy port does not cost a load.
        socket() if is_follower() else server.listen(host, port) as listener,
        options.loaded(
            header,
            gpu_layers,
            cpu_moe,
            n_cpu_moe,
            tensor_parallel,
            device=device,
            context=context,
            kv_type=kv_type,
            precision=precision,
            deterministic=deterministic,
            cache_tokens=cache_tokens,
            max_sequences=parallel,
            threads=threads,
            chat_template=template,
            lora=lora,
        ) as llm,
    ):
        llm.warm_up()
        address, port = listener.getsockname()[:2]
        if api_key is None and not server.is_loopback(address):
            print("warning: anyone who can reach this address may use the model: see --api-key", file=sys.stderr)
        url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        notice = f"Serving {printable(llm.name)} at {url}, with a context of {llm.context} tokens"
        server.Server(llm, access, limits, on_ready=lambda: print(notice, file=sys.stderr)).run([listener])
