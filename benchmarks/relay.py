"""python -m benchmarks.relay PORT SECONDS: passes a loopback server's traffic on, and holds each request back."""

import asyncio
import sys
from contextlib import closing, suppress

_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


async def _pass_on(reader, writer, delay):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(2**20):
            if delay and data.startswith(_METHODS):
                await asyncio.sleep(delay)
            writer.write(data)
            await writer.drain()


async def main(port, delay):
    async def connected(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        await asyncio.gather(_pass_on(reader, requests, delay), _pass_on(answers, writer, 0))

    server = await asyncio.start_server(connected, "127.0.0.1", 0, limit=2**20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
