"""A model that reads two files and then answers. It speaks one protocol, and refuses state that it did not issue."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FILES = {"start.txt": "Go on with end.txt, marker-one.", "end.txt": "The harbour is Lerwick, marker-two."}
ANSWER = "It is Lerwick."
PATHS = {"openai": "/v1/chat/completions", "anthropic": "/v1/messages", "responses": "/v1/responses"}
# The arguments with which each client's tool reads a file.
READERS = {
    "read_file": lambda path: {"path": path},
    "Bash": lambda path: {"command": f"cat {path}"},
    "exec_command": lambda path: {"cmd": f"cat {path}"},
}


class FakeModel(ThreadingHTTPServer):
    def __init__(self, name, protocol, fails_at_step=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name = name
        self.protocol = protocol
        self.fails_at_step = fails_at_step
        self.answered_steps = []
        self.refusals = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def settings(self):
        return (
            f'[[provider]]\nname = "{self.name}"\nprotocol = "{self.protocol}"\nmodels = {{ agent = "m" }}\n'
            f'base_url = "http://127.0.0.1:{self.server_port}/v1"\n'
        )

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        model = self.server
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        body = json.loads(text)
        if self.path.partition("?")[0] != PATHS[model.protocol]:
            return self.send_json(404, {"error": {"message": "no such path"}})
        step = 2 if "marker-two" in text else int("marker-one" in text)
        if model.fails_at_step is not None and step >= model.fails_at_step:
            return self.send_json(503, {"error": {"message": "the service is down"}})
        foreign = [state for state in re.findall(r"state-of-\w+", text) if state != f"state-of-{model.name}"]
        if foreign or "_understudy" in text:
            model.refusals.append(foreign or "a seal")
            return self.send_json(400, {"error": {"message": "this state cannot be read"}})

        tool = next((name for name in READERS if f'"{name}"' in json.dumps(body.get("tools"))), None)
        call = None
        if tool:
            model.answered_steps.append(step)
        if tool and step < len(FILES):
            call = {"id": f"call_{model.name}_{step}", "name": tool, "input": READERS[tool](list(FILES)[step])}
        reply, events = getattr(self, f"write_{model.protocol}")(f"{model.name}{step}", f"state-of-{model.name}", call)
        if body.get("stream"):
            self.send_events(events)
        else:
            self.send_json(200, reply)

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def send_events(self, events):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def write_openai(self, number, _state, call):
        message = {"role": "assistant", "content": None if call else ANSWER}
        if call:
            function = {"name": call["name"], "arguments": json.dumps(call["input"])}
            message["tool_calls"] = [{"index": 0, "id": call["id"], "type": "function", "function": function}]
        choice = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        head = {"id": number, "model": "m", "usage": {"prompt_tokens": 9, "completion_tokens": 9}}
        return head | {"choices": [choice | {"message": message}]}, [head | {"choices": [choice | {"delta": message}]}]

    def write_anthropic(self, number, state, call):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": state}
        block = {"type": "tool_use", **call} if call else {"type": "text", "text": ANSWER}
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        usage = {"input_tokens": 9, "output_tokens": 9}
        head = {"type": "message", "id": f"msg_{number}", "role": "assistant", "model": "m", "usage": usage}
        thoughts = [{"type": "thinking_delta", "thinking": "Hm."}, {"type": "signature_delta", "signature": state}]
        parts = [({"type": "thinking", "thinking": ""}, thoughts)]
        if call:
            arguments = {"type": "input_json_delta", "partial_json": json.dumps(call["input"])}
            parts.append((block | {"input": {}}, [arguments]))
        else:
            parts.append((block | {"text": ""}, [{"type": "text_delta", "text": ANSWER}]))
        events = [{"type": "message_start", "message": head | {"content": []}}]
        for index, (empty, deltas) in enumerate(parts):
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
        return head | stop | {"content": [thinking, block]}, events

    def write_responses(self, number, state, call):
        reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": state}
        if call:
            item = {"type": "function_call", "id": f"fc_{number}", "call_id": call["id"], "name": call["name"]}
            item["arguments"] = json.dumps(call["input"])
        else:
            part = {"type": "output_text", "text": ANSWER, "annotations": []}
            item = {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": [part]}
        output = [reasoning, item | {"status": "completed"}]
        head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": "m"}
        usage = {"input_tokens": 9, "output_tokens": 9, "total_tokens": 18}
        usage["input_tokens_details"] = {"cached_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        response = head | {"status": "completed", "output": output, "usage": usage}
        events = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
        events += [{"type": "response.output_item.done", "output_index": n, "item": x} for n, x in enumerate(output)]
        return response, [*events, {"type": "response.completed", "response": response}]
