"""As much of the W&B service as the real client needs to create, resume and fill a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """`mood` is `working`, `refusing` (a wrong key) or `silent` (it never answers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.mood, self.requests, self.run, self.rows = "working", 0, None, []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.rows += map(json.loads, history.get("content", ()))
            return {}
        query, variables = request.get("query", ""), request.get("variables")
        if "upsertBucket" in query:
            self.run = self.run or variables
            project = {"name": self.run["project"], "entity": {"name": "team"}}
            bucket = {"id": "1", "name": self.run["name"], "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket}}}
        if "RunResumeStatus" in query:
            return {"data": {"model": {"bucket": self.run and self._progress()}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "username": "me"}}}

    def _progress(self):
        return {
            "id": "1",
            "name": self.run["name"],
            "historyLineCount": len(self.rows),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.mood == "silent":
            server.closing.wait()
            return
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        known = self.path.endswith(("/graphql", "/file_stream"))
        status = 401 if server.mood == "refusing" else 200 if known else 404
        reply = server.answer(self.path, json.loads(body)) if status == 200 else {}
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
