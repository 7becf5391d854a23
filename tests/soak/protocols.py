"""Requests, answers and streams in each protocol: written for the fakes, and read for the callers."""

import json
from dataclasses import dataclass
from typing import Any

from book import Ask, Broken

PATHS = {
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
    "embeddings": "/v1/embeddings",
}
Json = dict[str, Any]
CHAT_USAGE = {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
USAGE = {"input_tokens": 20, "output_tokens": 10}
ERROR = {"type": "error", "error": {"type": "api_error", "message": "trouble"}}


def request(ask: Ask) -> Json:
    prompt = f"{'lorem ' * (ask.padding // 6)}Say {ask.mark}"
    body = {"model": ask.route} | ({"stream": True} if ask.stream else {})
    if ask.api in ("responses", "embeddings"):
        return body | {"input": prompt}
    return body | {"max_tokens": 200_000 if ask.width else 500, "messages": [{"role": "user", "content": prompt}]}


def said_so_far(body: Json) -> str:
    """The text that a request to continue a cut stream quotes."""
    history = body.get("messages") or (body["input"] if isinstance(body["input"], list) else [])
    turns = [turn["content"] for turn in history if turn.get("role") == "assistant"]
    return "".join(turn if isinstance(turn, str) else "".join(part["text"] for part in turn) for turn in turns)


def reply(api: str, name: str, model: str, text: str) -> Json:
    common = {"id": name, "model": model}
    if api == "chat":
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return common | {"object": "chat.completion", "created": 1, "choices": [choice], "usage": CHAT_USAGE}
    if api == "messages":
        said = {"role": "assistant", "content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
        return common | said | {"type": "message", "usage": USAGE}
    if api == "responses":
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        return common | {"object": "response", "status": "completed", "output": [item], "usage": USAGE}
    # The vector spells the text, so that it too carries the mark.
    data = [{"object": "embedding", "index": 0, "embedding": [float(ord(letter)) for letter in text]}]
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": 20, "total_tokens": 20}}


def text_of(api: str, body: Json) -> str:
    if api == "chat":
        return body["choices"][0]["message"]["content"]
    if api == "embeddings":
        return "".join(chr(int(number)) for number in body["data"][0]["embedding"])
    return "".join(part["text"] for part in (body if api == "messages" else body["output"][0])["content"])


def event(api: str, data: Json) -> bytes:
    name = "" if api == "chat" else f"event: {data['type']}\n"
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def stream(api: str, name: str, model: str, pieces: list[str]) -> list[bytes]:
    """The opening, then an event for each piece, then the ending."""
    whole = reply(api, name, model, "".join(pieces))
    if api == "chat":
        common = {"id": name, "object": "chat.completion.chunk", "created": 1, "model": model}

        def delta(change: Json, finish: str | None = None) -> Json:
            return common | {"choices": [{"index": 0, "delta": change, "finish_reason": finish}]}

        opening = [delta({"role": "assistant", "content": ""})]
        middle = [delta({"content": piece}) for piece in pieces]
        ending = [delta({}, "stop"), common | {"choices": [], "usage": CHAT_USAGE}]
    elif api == "messages":
        opening = [
            {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]
        middle = [
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}}
            for piece in pieces
        ]
        ending = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
            {"type": "message_stop"},
        ]
    else:
        begun = whole | {"status": "in_progress", "output": [], "usage": None}
        item = whole["output"][0] | {"id": f"msg_{name}"}
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        opening = [
            {"type": "response.created", "response": begun},
            {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
            {"type": "response.content_part.added", "part": {"type": "output_text", "text": ""}} | place,
        ]
        middle = [{"type": "response.output_text.delta", "delta": piece} | place for piece in pieces]
        ending = [
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ]
        for number, data in enumerate([*opening, *middle, *ending]):
            data["sequence_number"] = number
    runs = [b"".join(event(api, data) for data in run) for run in (opening, *([one] for one in middle), ending)]
    return [*runs[:-1], runs[-1] + (b"data: [DONE]\n\n" if api == "chat" else b"")]


@dataclass
class Heard:
    """What a caller makes of a stream."""

    text: str = ""
    finishes: int = 0
    is_ended: bool = False
    is_continued: bool = False
    error: str | None = None
    rest: bytes = b""

    def feed(self, data: bytes) -> None:
        *lines, self.rest = (self.rest + data).split(b"\n")
        for line in map(bytes.decode, lines):
            self.is_continued |= line.startswith(": understudy: continued by")
            if line.startswith("data:"):
                self.take(line[5:].strip())

    def take(self, data: str) -> None:
        if self.is_ended or self.error:
            raise Broken(f"an event came after the stream's end: {data}")
        if data == "[DONE]":
            self.is_ended = True
            return
        said = json.loads(data)
        kind = said.get("type")
        if "error" in said or kind in ("error", "response.failed"):
            self.error = data
        elif kind == "content_block_delta":
            self.text += said["delta"]["text"]
        elif kind == "response.output_text.delta":
            self.text += said["delta"]
        for choice in said.get("choices", []):
            self.text += choice["delta"].get("content") or ""
            self.finishes += bool(choice.get("finish_reason"))
        self.finishes += kind in ("message_delta", "response.completed")
        self.is_ended = kind in ("message_stop", "response.completed")
