"""tcp_relay.py SOCKET [CERTIFICATES]: serves a Unix socket on a loopback port, which it prints.

With a folder of certificates it speaks TLS, and demands the client's.
"""

import asyncio
import ssl
import sys


async def copy(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()


async def relay(client_reader, client_writer):
    reader, writer = await asyncio.open_unix_connection(sys.argv[1])
    await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer), return_exceptions=True)


def tls(folder):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=f"{folder}/ca.pem")
    context.load_cert_chain(f"{folder}/cert.pem", f"{folder}/key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    return context


async def main():
    server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=tls(sys.argv[2]) if sys.argv[2:] else None)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


asyncio.run(main())
