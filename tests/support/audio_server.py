"""A server with OpenAI's two audio routes, strict about names as some are. The text `hang` gets no answer."""

import json
import sys
import threading
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SOUND = bytes(range(256)) * 40


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/audio/speech":
            fields = json.loads(body)
            status, kind, answer = 200 if "voice" in fields else 422, "audio/mpeg", SOUND
        else:
            form = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            fields = {
                part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True).decode(
                    "latin-1"
                )
                for part in form.get_payload()
            }
            status, kind, answer = 200, "application/json", json.dumps({"text": fields["file"]}).encode()
        if "hang" in fields.values():
            threading.Event().wait()
        self.send_response(status if fields.get("model") == sys.argv[2] else 404)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(answer)


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
