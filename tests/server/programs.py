"""The real clients, as command lines."""

import os

from tests.support.process import WITNESS_PYTHON

PYTHONS = {
    "0.36": os.environ.get("FETCHSAFE_TEST_OLD_PYTHON"),
    "1.x": os.environ.get("FETCHSAFE_TEST_HUB1_PYTHON"),
    "2.x": WITNESS_PYTHON,
}

NODE_FETCH = """
const [url, path] = process.argv.slice(1);
fetch(url).then(async (response) => {
  if (!response.ok) throw new Error(`status ${response.status}`);
  require("fs").writeFileSync(path, Buffer.from(await response.arrayBuffer()));
});
"""
