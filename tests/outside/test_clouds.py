"""Sends one request through a vendor's own cloud client and through the gateway, and compares what a fake receives.

Every credential is made up, every token server is on loopback, and metadata look-ups are off.
"""

import base64
import json
import os
import re
import struct
import subprocess
import tempfile
import threading
import time
import unittest
import urllib.parse
import urllib.request
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt
from openai.providers import bedrock

BINARY = os.environ.get("UNDERSTUDY", "target/debug/understudy")
AWS = {
    "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
    "AWS_SECRET_ACCESS_KEY": "secret/of+this/test",
    "AWS_SESSION_TOKEN": "session-token-of-this-test",
}
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/claude.v1:0"
ASK = {"max_tokens": 9, "messages": [{"role": "user", "content": "Grüß Gott"}]}
RSA = rsa.generate_private_key(public_exponent=65537, key_size=2048)
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude",
    "content": [{"type": "text", "text": "Servus"}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 5, "output_tokens": 2},
}
EVENTS = [
    {"type": "message_start", "message": {**MESSAGE, "content": [], "stop_reason": None}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Servus"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop", "amazon-bedrock-invocationMetrics": {"inputTokenCount": 5}},
]
COMPLETION = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Servus"}, "finish_reason": "stop"}]}


def frame(payload, **headers):
    """One message in AWS's event stream."""
    named = {f":{name.replace('_', '-')}".encode(): value.encode() for name, value in headers.items()}
    head = b"".join(bytes([len(name)]) + name + b"\7" + struct.pack(">H", len(v)) + v for name, v in named.items())
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


def chunk(event):
    payload = {"bytes": base64.b64encode(json.dumps(event, indent=1).encode()).decode()}
    return frame(payload, message_type="event", event_type="chunk", content_type="application/json")


class Cloud(BaseHTTPRequestHandler):
    """Every cloud, and every token server. The server's `trouble` may answer a call in their place."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(404, {"message": "no such path"})

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        if self.path.endswith("/token"):
            self.server.token_requests.append((self.path, dict(urllib.parse.parse_qsl(raw.decode()))))
            token = {"access_token": "token-from-the-loopback-server", "expires_in": 3600, "token_type": "Bearer"}
            return self.send(500, {}) if "broken" in self.path else self.send(200, token)
        call = SimpleNamespace(path=self.path, headers=self.headers, raw=raw, body=json.loads(raw))
        if b"Health check" not in raw:
            self.server.calls.append(call)
        if answer := self.server.trouble(call):
            self.send(*answer)
        elif self.path.endswith("response-stream"):
            self.send(200, b"".join(map(chunk, EVENTS)), "application/vnd.amazon.eventstream")
        elif call.body.get("stream"):
            events = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in EVENTS)
            self.send(200, events.encode(), "text/event-stream")
        else:
            self.send(200, COMPLETION if "/chat/" in self.path else MESSAGE)

    def send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        # Frames must be found wherever the reads end.
        for start in range(0, len(data), 97):
            self.wfile.write(data[start : start + 97])


class Clouds(unittest.TestCase):
    def setUp(self):
        self.cloud = ThreadingHTTPServer(("127.0.0.1", 0), Cloud)
        self.cloud.calls, self.cloud.token_requests, self.cloud.trouble = [], [], lambda _: None
        threading.Thread(target=self.cloud.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(self.cloud.server_close)
        self.addCleanup(self.cloud.shutdown)
        self.url = f"http://127.0.0.1:{self.cloud.server_port}"
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def serve(self, providers, variables):
        """Starts a gateway whose route `m` goes to each of `providers`: a preset, a model and further settings."""
        tables = [
            f'[[provider]]\npreset = "{preset}"\nmodels = {{ m = "{model}" }}\ninstance_metadata = false\n{rest}'
            for preset, model, rest in providers
        ]
        settings = self.home / "understudy.toml"
        settings.write_text("\n".join(['server.listen = "127.0.0.1:0"', *tables]))
        log = self.home / "log"
        environment = {"HOME": str(self.home), "PATH": str(self.home), **variables}
        with log.open("w") as stderr:
            process = subprocess.Popen([Path(BINARY).resolve(), "serve"], cwd=self.home, env=environment, stderr=stderr)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        while not (listening := re.search(r"listening on (\S+)", log.read_text())):
            self.assertIsNone(process.poll(), log.read_text())
            time.sleep(0.01)
        self.gateway = listening[1]
        self.claude = self.enterContext(anthropic.Anthropic(base_url=self.gateway, api_key="any", max_retries=0))
        self.gpt = self.enterContext(openai.OpenAI(base_url=f"{self.gateway}/v1", api_key="any", max_retries=0))

    def bedrock(self, model=ARN, rest=""):
        return "bedrock-anthropic", model, f'base_url = "{self.url}"\nregion = "eu-west-1"\n{rest}'

    def vertex(self, preset="vertex-anthropic", model="claude@20260101"):
        return preset, model, f'base_url = "{self.url}/v1"\nregion = "us-east5"\nproject = "my-project"'

    def service_account(self, token_path="/token"):
        pem = RSA.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        account = {
            "type": "service_account",
            "client_email": "robot@my-project.example",
            "private_key": pem.decode(),
            "token_uri": self.url + token_path,
        }
        (self.home / "account.json").write_text(json.dumps(account))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(self.home / "account.json")}

    def assert_alike(self, *headers):
        """The last two calls, of which the first is the vendor's client's, ask for the same."""
        theirs, ours = self.cloud.calls[-2:]
        self.assertEqual((ours.path, ours.body), (theirs.path, theirs.body))
        for name in headers:
            self.assertEqual(ours.headers[name], theirs.headers[name], name)
        return ours

    def assert_signed(self, call, service, key="AKIDEXAMPLE"):
        """Signs the received request again with botocore, as AWS would."""
        scope, names, signature = re.findall(r"=([^,]+)", call.headers["authorization"])
        self.assertRegex(scope, rf"^{key}/\d{{8}}/eu-west-1/{service}/aws4_request$")
        headers = {name: call.headers[name] for name in names.split(";")}
        request = AWSRequest("POST", self.url + call.path, headers, call.raw)
        request.context["timestamp"] = call.headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key, AWS["AWS_SECRET_ACCESS_KEY"]), service, "eu-west-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        self.assertEqual(signature, signer.signature(text, request))

    def compare_messages(self, vendors, model, *headers):
        """Yields our call for a plain and for a streamed request."""
        betas = {"betas": ["one-2026-01-01", "two-2026-02-02"]}
        plain = [c.beta.messages.create(model=m, **ASK, **betas) for c, m in [(vendors, model), (self.claude, "m")]]
        self.assertEqual(plain[0].content, plain[1].content)
        yield self.assert_alike(*headers)
        streams = [
            [event.to_dict() for event in client.messages.create(model=name, stream=True, **ASK)]
            for client, name in [(vendors, model), (self.claude, "m")]
        ]
        self.assertEqual(streams[0], streams[1])
        self.assertEqual(len(streams[1]), len(EVENTS))
        yield self.assert_alike(*headers)

    def test_claude_on_bedrock(self):
        self.serve([self.bedrock()], AWS)
        keys = dict(zip(["aws_access_key", "aws_secret_key", "aws_session_token"], AWS.values()))
        with anthropic.AnthropicBedrock(base_url=self.url, aws_region="eu-west-1", **keys) as vendors:
            for call in self.compare_messages(vendors, ARN, "x-amz-security-token", "anthropic-beta"):
                self.assert_signed(call, "bedrock")

    def test_an_aws_profile_wins_over_the_variables(self):
        (self.home / ".aws").mkdir()
        profile = f"[work]\naws_access_key_id = AKIDWORK\naws_secret_access_key = {AWS['AWS_SECRET_ACCESS_KEY']}\n"
        (self.home / ".aws/credentials").write_text(profile)
        self.serve([self.bedrock(rest='profile = "work"')], AWS)
        self.assertEqual(self.gpt.chat.completions.create(model="m", **ASK).choices[0].message.content, "Servus")
        self.assert_signed(self.cloud.calls[-1], "bedrock", "AKIDWORK")
        self.assertEqual(self.cloud.calls[-1].body["anthropic_version"], "bedrock-2023-05-31")

    def test_a_bedrock_key_is_a_bearer_token(self):
        self.serve([self.bedrock()], {**AWS, "AWS_BEARER_TOKEN_BEDROCK": "bedrock-key"})
        with anthropic.AnthropicBedrock(base_url=self.url, aws_region="eu-west-1", api_key="bedrock-key") as vendors:
            self.assertEqual(len(list(self.compare_messages(vendors, ARN, "authorization", "x-api-key"))), 2)

    def test_openai_on_bedrock(self):
        url = f"{self.url}/openai/v1"
        self.serve([("bedrock", "openai.gpt", f'base_url = "{url}"')], {**AWS, "AWS_REGION": "eu-west-1"})
        keys = dict(zip(["access_key_id", "secret_access_key", "session_token"], AWS.values()))
        with openai.OpenAI(provider=bedrock(base_url=url, region="eu-west-1", **keys)) as vendors:
            for client, model in [(vendors, "openai.gpt"), (self.gpt, "m")]:
                client.chat.completions.create(model=model, messages=ASK["messages"], max_completion_tokens=9)
        self.assert_alike("x-amz-security-token")
        for call in self.cloud.calls:
            self.assert_signed(call, "bedrock-mantle")

    def test_claude_on_vertex(self):
        self.serve([self.vertex()], self.service_account())
        where = {"base_url": f"{self.url}/v1", "region": "us-east5", "project_id": "my-project"}
        with anthropic.AnthropicVertex(access_token="token-from-the-loopback-server", **where) as vendors:
            calls = self.compare_messages(vendors, "claude@20260101", "authorization", "anthropic-beta")
            self.assertEqual(len(list(calls)), 2)
        ((_, form),) = self.cloud.token_requests
        public = RSA.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        claims = jwt.decode(form["assertion"], certs=public, audience=f"{self.url}/token")
        self.assertEqual(claims["scope"], "https://www.googleapis.com/auth/cloud-platform")

    def test_gemini_on_vertex(self):
        self.serve([self.vertex("vertex-gemini", "gemini-pro")], self.service_account())
        url = f"{self.url}/v1/projects/my-project/locations/us-east5/endpoints/openapi"
        with openai.OpenAI(base_url=url, api_key="token-from-the-loopback-server") as vendors:
            for client, model in [(vendors, "google/gemini-pro"), (self.gpt, "m")]:
                client.chat.completions.create(model=model, **ASK)
        self.assert_alike("authorization")

    def test_azure_with_entra(self):
        entra = {"AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_ID": "app", "AZURE_CLIENT_SECRET": "secret"}
        url = f"{self.url}/openai/deployments/gpt?api-version=2026-01-01"
        self.serve([("azure", "gpt", f'base_url = "{url}"')], {**entra, "AZURE_AUTHORITY_HOST": self.url})
        token = "token-from-the-loopback-server"
        with openai.AzureOpenAI(azure_endpoint=self.url, api_version="2026-01-01", azure_ad_token=token) as vendors:
            for client, model in [(vendors, "gpt"), (self.gpt, "m")]:
                client.chat.completions.create(model=model, messages=ASK["messages"])
        self.assert_alike("authorization", "api-key")
        ((path, form),) = self.cloud.token_requests
        self.assertEqual(path, "/tenant/oauth2/v2.0/token")
        self.assertEqual(form["scope"], "https://cognitiveservices.azure.com/.default")

    def status(self):
        with urllib.request.urlopen(f"{self.gateway}/status") as response:
            return json.load(response)

    def test_missing_credentials_cost_only_their_provider(self):
        azure = ("azure", "gpt", f'base_url = "{self.url}/openai/v1"')
        last = ("anthropic", "claude", f'base_url = "{self.url}"')
        variables = {**self.service_account("/broken/token"), "ANTHROPIC_API_KEY": "any"}
        self.serve([self.bedrock(), self.vertex(), azure, last], variables)
        self.assertEqual(self.claude.messages.create(model="m", **ASK).content[0].text, "Servus")
        self.assertEqual([call.path for call in self.cloud.calls], ["/v1/messages"])
        healths = [(one["health"], one["reason"]) for one in self.status()["providers"]]
        self.assertEqual(healths, [("unavailable", "it has no credentials")] * 3 + [("healthy", None)])

    def test_an_exception_in_a_bedrock_stream_fails_over_to_vertex(self):
        throttled = frame({"message": "Too many"}, message_type="exception", exception_type="throttlingException")
        answer = (200, chunk(EVENTS[0]) + throttled, "application/vnd.amazon.eventstream")
        self.cloud.trouble = lambda call: answer if call.path.startswith("/model/") else None
        self.serve([self.bedrock(), self.vertex()], {**AWS, **self.service_account()})
        with self.claude.messages.stream(model="m", **ASK) as stream:
            self.assertEqual(stream.get_final_text(), "Servus")
        self.assertEqual(self.status()["providers"][0]["attempts"]["throttled"], 1)

    def test_refused_beta_flags_are_left_out_and_the_session_token_is_never_passed_on(self):
        refusal = (400, {"message": "invalid beta flag"})
        self.cloud.trouble = lambda call: refusal if "anthropic_beta" in call.body else None
        self.serve([self.bedrock()], AWS)
        for _ in range(2):
            self.claude.beta.messages.create(model="m", betas=["claude-code-20250219"], **ASK)
        self.assertEqual(["anthropic_beta" in call.body for call in self.cloud.calls], [True, False, False])
        self.cloud.trouble = lambda call: (400, {"message": f"you sent {call.headers['x-amz-security-token']}"})
        with self.assertRaisesRegex(anthropic.BadRequestError, r"you sent \[redacted\]"):
            self.claude.messages.create(model="m", **ASK)
