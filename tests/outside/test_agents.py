"""Real agents finish a task of two tool calls, although their provider goes down after the first.

Each runs with an empty home and a dummy key, and knows no address but the gateway's on loopback.
"""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from fake_model import ANSWER, FILES, PATHS, FakeModel

BINARY = Path(os.environ.get("UNDERSTUDY", "target/debug/understudy")).resolve()
AGENTS = Path(__file__).resolve().parent / "agents"
TASK = "Read start.txt and do as it says. Which harbour is it?"


def codex(url):
    provider = f'model_providers.understudy={{name="Understudy",base_url="{url}/v1"}}'
    settings = [provider, 'model_provider="understudy"', "analytics.enabled=false", "check_for_update_on_startup=false"]
    command = [AGENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--model", "agent"]
    # The fake asks for nothing but `cat`, and containers often forbid what Codex's sandbox needs.
    command += ["--sandbox", "danger-full-access"]
    return [*command, *(f"--config={setting}" for setting in settings), TASK], {}


def claude_code(url):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy"}
    variables["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    return [AGENTS / "node_modules/.bin/claude", "--model", "agent", "--print", TASK], variables


def openai_variables(url):
    return {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "dummy", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


def agents_sdk(url):
    return [sys.executable, "-IB", AGENTS / "agents_sdk.py", TASK], openai_variables(url)


def ai_sdk(url):
    return ["node", AGENTS / "ai_sdk.js", TASK], openai_variables(url)


class Agents(unittest.TestCase):
    def test_codex(self):
        self.finishes_with_every_backup(codex, "responses")

    def test_claude_code(self):
        self.finishes_with_every_backup(claude_code, "anthropic")

    def test_agents_sdk(self):
        self.finishes_with_every_backup(agents_sdk, "responses")

    def test_ai_sdk(self):
        self.finishes_with_every_backup(ai_sdk, "responses")

    def finishes_with_every_backup(self, client, own_protocol):
        for protocol in PATHS:
            with self.subTest(backup=protocol):
                primary = FakeModel("primary", own_protocol, fails_at_step=1)
                backup = FakeModel("backup", protocol)
                self.addCleanup(primary.stop)
                self.addCleanup(backup.stop)
                output = self.run_client(client, self.serve(primary.settings() + backup.settings()))
                self.assertIn(ANSWER, output)
                self.assertEqual(primary.answered_steps, [0])
                self.assertEqual(backup.answered_steps, [1, 2])
                self.assertEqual(primary.refusals + backup.refusals, [])

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def serve(self, providers):
        folder = self.folder()
        (folder / "understudy.toml").write_text(providers + '[server]\nlisten = "127.0.0.1:0"\n')
        gateway = subprocess.Popen([BINARY, "serve"], cwd=folder, env={}, stderr=subprocess.PIPE, text=True)
        self.enterContext(gateway)
        self.addCleanup(gateway.kill)
        return next(url[0] for line in gateway.stderr if (url := re.search(r"http://127\.0\.0\.1:\d+", line)))

    def run_client(self, client, url):
        command, variables = client(url)
        folder = self.folder()
        for name, text in FILES.items():
            (folder / name).write_text(text)
        variables |= {"HOME": str(self.folder()), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 120}
        result = subprocess.run(command, cwd=folder, env=variables, check=False, **options)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout
