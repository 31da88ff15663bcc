"""Rows that wait for a host hold up no row that has its picture."""

import asyncio
import socket

from raylora import AsyncLLM, RequestError
from tests.support.scheduling import greedy
from tests.support.vision import png, tiny_vlm


def test_a_row_with_its_picture_passes_those_whose_host_stalls():
    async def run(llm, host):
        def ask(image):
            prompt = {"prompt": "What?", "images": [image]}
            return asyncio.ensure_future(llm.compute("", prompt, greedy(1), None, None))

        stalled = [ask(f"http://127.0.0.1:{host.getsockname()[1]}/{i}.png") for i in range(20)]
        assert (await ask(png(1))).outputs[0].token_ids
        assert not any(row.done() for row in stalled)
        host.close()
        return await asyncio.gather(*stalled, return_exceptions=True)

    with (
        AsyncLLM(tiny_vlm(), allowed_media_domains=["127.0.0.1"]) as llm,
        socket.create_server(("127.0.0.1", 0)) as host,
    ):
        errors = asyncio.run(run(llm, host))
    assert all(isinstance(e, RequestError) and "cannot be fetched" in str(e) for e in errors)
