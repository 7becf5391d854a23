"""The status page in Chromium, in front of providers that each test breaks and mends."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

from playwright.sync_api import expect, sync_playwright

BINARY = Path(os.environ.get("UNDERSTUDY", "target/debug/understudy")).resolve()
MARKUP = "<img src=x onerror=document.title=1>"
PRICES = "prices.m = { input = 1000, output = 0 }"
REPLY = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 100, "completion_tokens": 1}}
PHONE = {"viewport": {"width": 360, "height": 740}}
expect.set_options(timeout=40_000)


class Provider(BaseHTTPRequestHandler):
    """Does what its server's `mode` says."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"] or 0))
        if self.server.mode == "hang":
            self.rfile.read(1)
            return
        status = {"well": 200, "fail": 503, "throttle": 429}[self.server.mode]
        self.send_response(status)
        self.send_header("retry-after", "1")
        self.end_headers()
        self.wfile.write(json.dumps(REPLY if status == 200 else {"error": {"message": MARKUP}}).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    mode = "well"

    def handle_error(self, *_):
        """The gateway closes the calls that it no longer needs."""


class Page(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        chromium = cls.enterClassContext(sync_playwright()).chromium
        cls.browser = cls.enterClassContext(chromium.launch(executable_path=shutil.which("chromium")))

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.providers = {}
        for name in ["primary", "backup"]:
            self.providers[name] = self.enterContext(Server(("127.0.0.1", 0), Provider))
            threading.Thread(target=self.providers[name].serve_forever, args=[0.01], daemon=True).start()
            self.addCleanup(self.providers[name].shutdown)

    def set(self, mode, *names):
        for name in names or self.providers:
            self.providers[name].mode = mode

    def write_settings(self, rest="", ports=None):
        ports = ports or {name: server.server_port for name, server in self.providers.items()}
        table = "[[provider]]\nname = '{}'\nbase_url = 'http://127.0.0.1:{}'\nmodels.chat = 'm'"
        lines = ["server.listen = '127.0.0.1:0'", rest, *(table.format(*pair) for pair in ports.items())]
        (self.folder / "understudy.toml").write_text("\n".join(lines))

    def open(self, *arguments, **options):
        # Python ignores SIGXFSZ, and so does the gateway then.
        settings = {"cwd": self.folder, "env": {"KEY": "sesame", "ADMIN": "root"}, "restore_signals": False}
        self.process = self.enterContext(subprocess.Popen([BINARY, *arguments], stderr=subprocess.PIPE, **settings))
        self.addCleanup(self.process.kill)
        lines = (re.search(rb"(?:listening on|demo is at) (http://[\d.:]+)", line) for line in self.process.stderr)
        self.url = next(filter(None, lines))[1].decode()
        self.page = self.enterContext(self.browser.new_page(**options))
        self.page.goto(self.url)
        self.summary = self.page.locator("#summary")
        self.banner = self.page.get_by_role("alert")

    def serve(self, rest="", ports=None, **options):
        self.write_settings(rest, ports)
        self.open("serve", **options)

    def ask(self, body=b'{"model": "chat", "messages": []}', timeout=3):
        try:
            urlopen(Request(f"{self.url}/v1/chat/completions", body, {"x-api-key": "sesame"}), timeout=timeout).close()
        except OSError:
            return False
        return True

    def start_traffic(self):
        stopped = threading.Event()
        self.addCleanup(stopped.set)

        def send():
            while not stopped.wait(0.1):
                threading.Thread(target=self.ask, kwargs={"timeout": 20}, daemon=True).start()

        threading.Thread(target=send, daemon=True).start()

    def card(self, name):
        return self.page.locator("article", has=self.page.get_by_role("heading", name=name))

    def test_an_outage_in_the_demo_leaves_a_record(self):
        self.open("demo", "--serve", "0", **PHONE)
        primary = self.card("primary")
        expect(self.page.locator("#routes")).to_contain_text("chat → primary (fake)")
        primary.get_by_role("button", name="Fail").click()
        expect(primary.get_by_role("button", pressed=True)).to_have_text("Fail")
        expect(primary).to_contain_text(re.compile("✕ unavailable.*HTTP 503. Next probe in"))
        expect(self.page).to_have_title("⚠ primary is unavailable – Understudy")
        expect(self.page.locator("#routes")).to_contain_text("chat → backup (fake)")
        expect(self.page.locator("#chart")).to_contain_text("▲")
        self.assertEqual(self.page.evaluate("document.documentElement.scrollWidth"), 360)
        primary.get_by_role("button", name="Mend").click()
        expect(self.page.locator("#outages")).to_contain_text("ended")
        self.page.reload()
        expect(self.summary).to_have_text("All providers are healthy; no requests lost in five minutes.")
        carried = self.page.locator("#totals div", has_text="By a backup").locator("dd").text_content()
        record = rf"primary \(fake\): HTTP 503Began .*, ended .*{carried} requests answered elsewhere, 0 lost.*\$0"
        expect(self.page.locator("#outages li")).to_have_text([re.compile(record)])

    def test_callers_who_give_up_and_rejected_requests_are_shown(self):
        self.set("hang")
        self.serve()
        with ThreadPoolExecutor(40) as callers:
            self.assertFalse(any(callers.map(lambda _: self.ask(timeout=10), range(40))))
        self.ask(b"not JSON")
        self.ask(b'{"model": "none"}')
        expect(self.summary).to_contain_text("40 callers got no answer, 2 requests rejected")
        expect(self.summary).to_contain_text("primary is unavailable; backup is degraded")
        expect(self.card("backup")).to_contain_text("its ping failed")

    def test_a_spent_budget_and_a_shutdown_get_a_banner(self):
        self.serve(f"{PRICES}\nbudget.daily_usd = 0.15")
        self.assertEqual([self.ask() for _ in range(3)], [True, True, False])
        expect(self.banner).to_contain_text("The daily budget is spent")
        expect(self.summary).not_to_contain_text("healthy")

        self.serve()
        self.set("hang")
        threading.Thread(target=self.ask, kwargs={"timeout": 20}, daemon=True).start()
        expect(self.card("primary")).to_contain_text("1 / 0")
        self.process.terminate()
        expect(self.banner).to_contain_text("is stopping. It refuses new requests, and waits for 1 request.")

    def test_dead_providers_show_without_traffic_and_come_first(self):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            well = {f"well-{number}": self.providers["primary"].server_port for number in range(28)}
            dead = {name: closed.getsockname()[1] for name in ["dead-1", "dead-2"]}
            self.serve(ports=well | dead, **PHONE)
            expect(self.card("dead-1")).to_contain_text("not tried yet")
            expect(self.summary).to_contain_text("dead-1, dead-2 are unavailable")
            expect(self.card("dead-1")).to_be_in_viewport()

    def test_both_are_healthy_again_after_both_have_failed(self):
        self.serve()
        self.set("fail")
        self.start_traffic()
        expect(self.summary).to_contain_text("primary, backup are unavailable")
        expect(self.page.locator("#routes")).to_contain_text("no provider can answer")
        self.set("well")
        expect(self.summary).to_contain_text("All providers are healthy")

    def test_the_cause_is_the_present_one(self):
        self.serve()
        self.start_traffic()
        primary = self.card("primary")
        expect(primary).to_contain_text("100%")
        time.sleep(2)
        self.set("hang", "primary")
        expect(primary).to_contain_text(re.compile("stalled.*recent calls0%"))
        self.set("fail", "primary")
        expect(primary).to_contain_text(re.compile(r"HTTP 503\. Next.*ago: HTTP 503$"))
        self.set("throttle", "backup")
        expect(self.card("backup")).to_contain_text(re.compile(r"degraded, [4-9]\.\d s"))

    def test_the_days_total_outlasts_a_rename_and_unpriced_calls_say_so(self):
        settings = self.folder / "understudy.toml"
        self.serve(PRICES)
        self.ask()
        settings.write_text(settings.read_text().replace("primary", "renamed"))
        self.process.send_signal(signal.SIGHUP)
        expect(self.card("renamed")).to_be_visible()
        expect(self.page.locator("#totals")).to_contain_text("(UTC)$0.1000")

        self.serve()
        self.ask()
        expect(self.page.locator("#totals")).to_contain_text("(UTC)unpriced")

    def test_redis_and_the_ledger_get_a_banner(self):
        self.serve("redis.url = 'redis://127.0.0.1:1'")
        expect(self.banner).to_contain_text("Redis cannot be reached")

        self.serve(f"{PRICES}\nbudget.daily_usd = 100")
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        self.assertTrue(self.ask())
        expect(self.banner).to_contain_text("Spend is not being saved: the ledger")

    def test_keys_a_providers_words_a_selection_and_lost_contact(self):
        self.set("fail", "primary")
        self.serve("server.api_key_env = 'KEY'\nserver.admin_key_env = 'ADMIN'", **PHONE)
        self.ask()

        def log_in(key):
            self.page.get_by_label("needs its key").fill(key)
            self.page.get_by_role("button", name="Show status").click()

        log_in("“sesame”")
        expect(self.banner).to_have_text("That key was not accepted.")
        log_in("wrong")
        expect(self.banner).to_have_text("That key was not accepted (try 2).")
        log_in("sesame")
        expect(self.page.locator(".error")).to_have_text("HTTP 503")
        self.assertNotIn("onerror", self.page.locator("main").text_content())
        self.page.reload()
        log_in("root")
        expect(self.page.locator(".error")).to_have_text(f"HTTP 503: {MARKUP}")
        self.assertEqual((self.page.locator("img").count(), self.page.locator(".buttons").count()), (0, 0))

        self.page.locator(".error").select_text()
        self.page.wait_for_timeout(2500)
        self.assertIn(MARKUP, self.page.evaluate("getSelection().toString()"))

        self.process.kill()
        expect(self.summary).to_contain_text("As of")
        expect(self.summary).to_have_css("font-weight", "400")
        self.page.locator("#incidents").scroll_into_view_if_needed()
        expect(self.banner).to_contain_text("Lost contact")
        expect(self.banner).to_be_in_viewport()
