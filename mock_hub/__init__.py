"""A Hugging Face Hub on loopback, with faults that a test switches on. See README.md."""

from mock_hub import faults
from mock_hub.content import Virtual
from mock_hub.hub import MockHub
from mock_hub.repo import TOKEN, TOKEN_WITHOUT_ACCESS, Repo

__all__ = ["TOKEN", "TOKEN_WITHOUT_ACCESS", "MockHub", "Repo", "Virtual", "faults"]
