"""The metrics in Prometheus, and the traces at a collector."""

import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

BINARY = os.environ.get("UNDERSTUDY", "target/debug/understudy")


def fetch(url, data=None, headers=None):
    try:
        with urlopen(Request(url, data, headers or {})) as response:
            return response.read()
    except URLError as error:
        return getattr(error, "read", bytes)()


class Recorder(BaseHTTPRequestHandler):
    """A collector of traces, and a provider that fails."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.seen.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200 if self.path == "/v1/traces" else 500)
        self.end_headers()
        self.wfile.write(b"" if self.path == "/v1/traces" else json.dumps({"error": {"message": "down"}}).encode())


class Monitoring(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_program(self, *command, **options):
        process = self.enterContext(subprocess.Popen(command, text=True, **options))
        self.addCleanup(process.kill)
        return process

    def understudy(self, *arguments, env=None):
        process = self.run_program(BINARY, *arguments, env=env or {}, stderr=subprocess.PIPE)
        return process, re.search(r"http://[\d.:]+", process.stderr.readline())[0]

    def failing_gateway(self, *arguments, **env):
        """A gateway with a key that has lost one request, and what its provider and collector have seen."""
        server = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Recorder))
        server.seen, address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        settings = self.folder / "understudy.toml"
        text = "server = { listen = '127.0.0.1:0', api_key_env = 'KEY' }\nretry.max_attempts = 1\n"
        settings.write_text(f"{text}[[provider]]\nname = 'a'\nbase_url = '{address}'")
        process, url = self.understudy(
            "serve",
            "--config",
            settings,
            *arguments,
            env={"KEY": "sesame", "OTEL_EXPORTER_OTLP_ENDPOINT": address, **env},
        )
        headers = {"x-api-key": "sesame", "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
        fetch(f"{url}/v1/chat/completions", b'{"model": "chat", "messages": ["a secret prompt"]}', headers)
        return process, url, server.seen

    def test_traces_carry_on_the_callers_and_logs_can_be_json(self):
        process, _, seen = self.failing_gateway("--log-format", "json")
        process.terminate()
        messages = {json.loads(line)["message"] for line in process.stderr}
        self.assertLessEqual({"health changed", "request failed"}, messages)
        traces = b"".join(body for path, body in seen if path == "/v1/traces")
        self.assertEqual(traces.count(bytes.fromhex("ab" * 16)), 3)
        self.assertTrue(b"gen_ai.request.model" in traces and b"secret" not in traces)

    def test_prometheus_takes_the_rules_and_answers_every_query_of_the_dashboard(self):
        _, url = self.understudy("demo", "--serve", "0")
        fetch(f"{url}/demo/primary/fail", b"")
        subprocess.run(["promtool", "check", "rules", "monitoring/alerts.yml"], check=True)
        subprocess.run(["promtool", "check", "metrics"], input=fetch(f"{url}/metrics"), check=True)
        job = {
            "job_name": "understudy",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [url.removeprefix("http://")]}],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
        self.run_program("prometheus", *options, cwd=self.folder, stderr=subprocess.DEVNULL)

        def has_data(query):
            answer = fetch(
                f"http://{address}/api/v1/query?{urlencode({'query': query.replace('$__rate_interval', '30s')})}"
            )
            return b'"value"' in answer

        panels = json.loads(Path("monitoring/grafana.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel["targets"]]
        for _ in range(60):
            time.sleep(1)
            if not (queries := [query for query in queries if not has_data(query)]):
                break
        self.assertEqual(queries, [])
