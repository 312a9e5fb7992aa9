"""An object store, a work queue and a chat hook on loopback, which notes all that reaches it."""

import contextlib
import http.server
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        server, reply = self.server, b""
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        server.requests.append((self.command, self.path, body))
        if self.command == "PUT":
            server.store[self.path] = body
        elif self.command == "DELETE":
            server.store = {key: value for key, value in server.store.items() if not key.startswith(self.path)}
        elif self.command == "GET":
            reply = server.store.get(self.path, b"0")
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port, self.url = self.server_port, f"http://127.0.0.1:{self.server_port}"
        self.connections, self.requests, self.store = 0, [], {}

    def verify_request(self, *_):
        self.connections += 1
        return True

    def handle_error(self, *_):
        pass  # a raw client hangs up without reading the answer


@contextlib.contextmanager
def counting_server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
