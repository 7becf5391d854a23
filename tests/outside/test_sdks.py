"""The official OpenAI and Anthropic SDKs against the gateway, in front of one strict fake of each protocol."""

import json
import os
import re
import subprocess
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

import anthropic
import openai

BINARY = os.environ.get("UNDERSTUDY", "target/debug/understudy")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CITIES = ["Oslo", "Zürich"]


class Vendor(BaseHTTPRequestHandler):
    """Asks for two tools at once in each of two turns, and then answers. `trouble` makes a protocol misbehave."""

    trouble: ClassVar[dict] = {}

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/responses"):
            return self.send(404, {"error": {"message": "no such path"}})
        protocol = "anthropic" if self.path.endswith("/messages") else "openai"
        trouble = self.trouble.get(protocol)
        if isinstance(trouble, int):
            return self.send(
                trouble,
                {"error": {"type": "trouble", "message": "trouble"}},
                {"retry-after": "900"} if trouble == 429 else {},
            )
        try:
            reply, events = getattr(self, protocol)(body)
        except AssertionError as objection:
            return self.send(400, {"error": {"type": "invalid_request_error", "message": repr(objection)}})
        if not body.get("stream"):
            return self.send(200, reply)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events[:4] if trouble == "cut" else events:
            name = f"event: {event['type']}\n" if protocol == "anthropic" else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def openai(self, body):
        asked = [call for turn in body["messages"] for call in turn.get("tool_calls") or []]
        assert [call["id"] for call in asked] == [m["tool_call_id"] for m in body["messages"] if m["role"] == "tool"]
        assert all(json.loads(call["function"]["arguments"])["city"] in CITIES for call in asked)
        assert "max_tokens" not in body and not any("reasoning_content" in turn for turn in body["messages"])
        cities = CITIES if len(asked) < 4 else []
        calls = [
            {
                "id": f"functions.weather:{len(asked) + n}",
                "type": "function",
                "function": {"name": "weather", "arguments": json.dumps({"city": city})},
            }
            for n, city in enumerate(cities)
        ]
        finish, usage = (
            "tool_calls" if calls else "stop",
            {"prompt_tokens": 30, "completion_tokens": 7, "total_tokens": 37},
        )
        deltas = [
            {"role": "assistant", "content": ""},
            {"reasoning_content": "hm"},
            {"content": "from "},
            {"content": "openai"},
        ]
        for index, call in enumerate(calls):
            arguments = call["function"]["arguments"]
            deltas.append(
                {"tool_calls": [{**call, "index": index, "function": {"name": "weather", "arguments": arguments[:4]}}]}
            )
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": arguments[4:]}}]})
        head = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        events = [
            {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else finish}]}
            for delta in [*deltas, {}]
        ]
        message = {
            "role": "assistant",
            "content": "from openai",
            "reasoning_content": "hm",
            "tool_calls": calls or None,
        }
        reply = {
            **head,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": usage,
        }
        return reply, [*events, {**head, "choices": [], "usage": usage}]

    def anthropic(self, body):
        blocks = [block for turn in body["messages"] if isinstance(turn["content"], list) for block in turn["content"]]
        asked = [block for block in blocks if block["type"] == "tool_use"]
        assert [block["id"] for block in asked] == [
            block["tool_use_id"] for block in blocks if block["type"] == "tool_result"
        ]
        assert all(re.fullmatch(r"[\w-]+", block["id"]) and block["input"]["city"] in CITIES for block in asked)
        assert all(block["signature"] == "signed" for block in blocks if block["type"] == "thinking")
        assert body["max_tokens"] and self.headers["anthropic-version"]
        cities = CITIES if len(asked) < 4 else []
        calls = [
            {"type": "tool_use", "id": f"toolu_{len(asked) + n}", "name": "weather", "input": {"city": city}}
            for n, city in enumerate(cities)
        ]
        parts = [
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": text} for text in ("from ", "anthropic")]),
            (
                {"type": "thinking", "thinking": "", "signature": ""},
                [{"type": "thinking_delta", "thinking": "hm"}, {"type": "signature_delta", "signature": "signed"}],
            ),
            *(
                (
                    {**call, "input": {}},
                    [
                        {"type": "input_json_delta", "partial_json": piece}
                        for piece in json.dumps(call["input"]).partition(":")
                    ],
                )
                for call in calls
            ),
        ]
        usage, stop = {"input_tokens": 30, "output_tokens": 7}, "tool_use" if calls else "end_turn"
        head = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
        events = [{"type": "message_start", "message": head}]
        for index, (empty, deltas) in enumerate(parts):
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}},
            {"type": "message_stop"},
        ]
        content = [
            {"type": "text", "text": "from anthropic"},
            {"type": "thinking", "thinking": "hm", "signature": "signed"},
            *calls,
        ]
        return {**head, "content": content, "stop_reason": stop}, events


class Sdks(unittest.TestCase):
    def setUp(self):
        Vendor.trouble.clear()
        server = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Vendor))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        settings = Path(self.enterContext(tempfile.TemporaryDirectory())) / "understudy.toml"
        text = "server.listen = '127.0.0.1:0'\nretry.max_attempts = 1\nbreaker = { failure_threshold = 99, window = '1ms' }\n"
        for preset in ("openai", "anthropic"):
            text += f"[[provider]]\npreset = '{preset}'\nbase_url = 'http://127.0.0.1:{server.server_port}/v1'\nmodels.chat = 'm'\n"
        settings.write_text(text)
        keys = {"OPENAI_API_KEY": "not-a-key", "ANTHROPIC_API_KEY": "not-a-key"}
        gateway = self.enterContext(
            subprocess.Popen([BINARY, "serve", "--config", settings], env=keys, stderr=subprocess.PIPE, text=True)
        )
        self.addCleanup(gateway.kill)
        url = re.search(r"http://\S+", gateway.stderr.readline())[0]
        self.openai = self.enterContext(openai.OpenAI(base_url=f"{url}/v1", api_key="unused"))
        self.anthropic = self.enterContext(anthropic.Anthropic(base_url=url, api_key="unused"))

    def through_openai(self, messages, stream, **options):
        """One turn, added to `messages`. Gives its text, the tools' arguments and its tokens."""
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        request = {"model": "chat", "messages": messages, "tools": tools, "max_tokens": 99, **options}
        if stream:
            with self.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = self.openai.chat.completions.create(**request)
        message = completion.choices[0].message
        calls = message.tool_calls or []
        self.assertEqual(completion.choices[0].finish_reason, "tool_calls" if calls else "stop")
        messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in calls)]
        return (
            message.content,
            [json.loads(call.function.arguments) for call in calls],
            (completion.usage.prompt_tokens, completion.usage.completion_tokens),
        )

    def through_anthropic(self, messages, stream, **options):
        request = {
            "model": "chat",
            "messages": messages,
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "max_tokens": 99,
            **options,
        }
        if stream:
            with self.anthropic.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = self.anthropic.messages.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        self.assertEqual(message.stop_reason, "tool_use" if calls else "end_turn")
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "rain"} for call in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        text = "".join(block.text for block in message.content if block.type == "text")
        return text, [call.input for call in calls], (message.usage.input_tokens, message.usage.output_tokens)

    def ways(self):
        """Each SDK with its module, plain and streaming."""
        return [
            (sdk, turn, stream)
            for sdk, turn in ((openai, self.through_openai), (anthropic, self.through_anthropic))
            for stream in (False, True)
        ]

    def test_a_tool_loop_changes_provider_at_every_turn(self):
        for sdk, turn, stream in self.ways():
            for order in (("openai", "anthropic", "openai"), ("anthropic", "openai", "anthropic")):
                with self.subTest(sdk=sdk.__name__, stream=stream, order=order):
                    messages = [{"role": "user", "content": "How is the weather?"}]
                    for number, provider in enumerate(order):
                        Vendor.trouble["openai"] = None if provider == "openai" else 503
                        wanted = [{"city": city} for city in CITIES] if number < 2 else []
                        self.assertEqual(turn(messages, stream), (f"from {provider}", wanted, (30, 7)))

    def test_errors_arrive_as_their_own_exception_types(self):
        for status, exception in ((400, "BadRequestError"), (500, "InternalServerError"), (429, "RateLimitError")):
            Vendor.trouble.update(openai=status, anthropic=status)
            for sdk, turn, stream in self.ways():
                with (
                    self.subTest(sdk=sdk.__name__, stream=stream, status=status),
                    self.assertRaises(getattr(sdk, exception)),
                ):
                    turn([{"role": "user", "content": "Hi"}], stream)
        for sdk, turn, stream in self.ways():
            with self.subTest(sdk=sdk.__name__), self.assertRaises(sdk.NotFoundError):
                turn([{"role": "user", "content": "Hi"}], stream, model="nope")

    def test_a_cut_stream_raises(self):
        Vendor.trouble.update(openai="cut", anthropic="cut")
        for sdk, turn in ((openai, self.through_openai), (anthropic, self.through_anthropic)):
            for provider in ("openai", "anthropic"):
                with (
                    self.subTest(sdk=sdk.__name__, provider=provider),
                    self.assertRaisesRegex(sdk.APIError, "broke off"),
                ):
                    turn([{"role": "user", "content": "Hi"}], True, extra_headers={"x-understudy-providers": provider})

    def test_both_can_list_the_models(self):
        self.assertEqual(
            [[model.id for model in client.models.list()] for client in (self.openai, self.anthropic)],
            [["chat"], ["chat"]],
        )


if __name__ == "__main__":
    unittest.main()
