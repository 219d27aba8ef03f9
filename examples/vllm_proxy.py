"""A proxy that has one `vllm serve` prefill each request, and another decode it.

    python examples/vllm_proxy.py --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8200

It passes on `/v1/completions` and `/v1/chat/completions`, and has decode answer `/v1/models`
and `/health`. It needs aiohttp, as vLLM does.
"""

import argparse
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aiohttp import web

FOR_PREFILL = {
    "kv_transfer_params": {"do_remote_decode": True},
    "max_tokens": 1,
    "n": 1,
    "stream": False,
}
ONLY_FOR_DECODE = {"max_completion_tokens", "min_tokens", "stream_options"}


class Proxy:
    def __init__(self, prefill: str, decode: str) -> None:
        self.prefill, self.decode = prefill, decode

    async def connect(self, _app: web.Application) -> AsyncIterator[None]:
        unlimited = aiohttp.TCPConnector(limit=0)
        self.client = aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout())
        async with self.client:
            yield

    async def complete(self, request: web.Request) -> web.StreamResponse:
        try:
            # A client's own parameters are dropped, since they could make decode dial any address.
            body = await request.json() | {"kv_transfer_params": None}
        except (TypeError, ValueError):
            raise web.HTTPBadRequest(text="the body is not a JSON object") from None
        if has_one_prompt(body):
            short = {name: body[name] for name in body.keys() - ONLY_FOR_DECODE} | FOR_PREFILL
            async with await self.send(self.prefill, request, short) as reply:
                if not reply.ok:
                    return await relay(reply, request)
                body["kv_transfer_params"] = (await reply.json()).get("kv_transfer_params")
        async with await self.send(self.decode, request, body) as reply:
            return await relay(reply, request)

    async def ask_decode(self, request: web.Request) -> web.StreamResponse:
        async with await self.send(self.decode, request, None) as reply:
            return await relay(reply, request)

    async def send(self, server: str, request: web.Request, body: Any) -> aiohttp.ClientResponse:
        headers = {
            name: request.headers[name] for name in ["Authorization"] if name in request.headers
        }
        try:
            return await self.client.request(
                request.method, server + request.path, json=body, headers=headers
            )
        except aiohttp.ClientError as error:
            raise web.HTTPBadGateway(text=f"cannot reach {server}: {error}") from None


async def relay(reply: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status)
    response.content_type = reply.content_type
    await response.prepare(request)
    async for chunk in reply.content.iter_any():
        await response.write(chunk)
    return response


def has_one_prompt(body: dict[str, Any]) -> bool:
    """A response has room for one hand-off, so a batch of prompts goes straight to decode."""
    prompt = body.get("prompt")
    return not isinstance(prompt, list) or len(prompt) < 2 or isinstance(prompt[0], int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prefill", default="http://127.0.0.1:8100")
    parser.add_argument("--decode", default="http://127.0.0.1:8200")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    proxy = Proxy(arguments.prefill, arguments.decode)
    app = web.Application(client_max_size=256 << 20)
    app.cleanup_ctx.append(proxy.connect)
    app.add_routes(
        web.post(f"/v1/{x}", proxy.complete) for x in ("completions", "chat/completions")
    )
    app.add_routes(web.get(path, proxy.ask_decode) for path in ("/v1/models", "/health"))
    web.run_app(app, host=arguments.host, port=arguments.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
