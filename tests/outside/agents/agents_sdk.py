"""An agent on OpenAI's Agents SDK that leaves its history with the provider."""

import sys
from pathlib import Path

from agents import Agent, Runner, function_tool


@function_tool
def read_file(path: str) -> str:
    """Reads a text file."""
    return Path(path).read_text()


agent = Agent(name="reader", model="agent", tools=[read_file])
print(Runner.run_sync(agent, sys.argv[1], auto_previous_response_id=True).final_output)
